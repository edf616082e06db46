// The login, which lies in this origin's storage and never in a cookie.

import { shared } from "./html.js";
import { send } from "./http.js";

const KEY = "pinfold.login.v1";
const LOGINS = "/pinfold/v1/logins";

function stored() {
  try {
    return JSON.parse(localStorage.getItem(KEY));
  } catch {
    return null;
  }
}

const state = shared({ login: stored() });
addEventListener("storage", ({ key }) => key === KEY && state.set({ login: stored() }));

export const useLogin = state.use;
export const secret = () => state.get().login?.secret;

/** What the login's token allows. The server decides; this only hides what it would refuse. */
export function scope() {
  const token = state.get().login?.token ?? {};
  const acts = !token.readOnly;
  return {
    ...token,
    runs: acts,
    seesSandbox: !token.user,
    managesSandbox: acts && !token.user,
    seesProject: !token.sandbox,
    managesProject: acts && !token.sandbox,
  };
}

/** Trades a token or a one-time code for a login, so that neither is ever stored. */
async function trade(credential) {
  if (!/^[!-~]+$/.test(credential)) throw new Error("That has a character that no token has.");
  return (await send(credential, "POST", LOGINS)).json();
}

/** The login that it replaces ends, since nobody could sign out of that any more. */
export function adopt(login) {
  const replaced = secret();
  localStorage.setItem(KEY, JSON.stringify(login));
  state.set({ login });
  if (replaced) send(replaced, "DELETE", `${LOGINS}/current`).catch(() => {});
}

export const signIn = async (credential) => adopt(await trade(credential));

const isGood = (login) =>
  send(login.secret, "GET", "/pinfold/v1/whoami").then(() => true, (error) => error.status !== 401);

/** Any page can send the browser to a link, so another token's login is only `offered`. */
export async function signInFromLink() {
  const code = location.hash.match(/^#code=(\w+)$/)?.[1];
  if (!code) return;
  location.replace("#/");
  try {
    const offered = await trade(code);
    const { login } = state.get();
    const isOwn = ["createdBy", "project"].every((key) => login?.token[key] === offered.token[key]);
    if (login && !isOwn && (await isGood(login))) state.set({ login, offered });
    else adopt(offered);
  } catch (error) {
    state.set({ login: state.get().login, problem: error.message });
  }
}

function forgetLogin(problem) {
  localStorage.removeItem(KEY);
  state.set({ login: null, problem });
}

/** By the storage, where another tab may just have replaced the one that was `used`. */
export function noteRefusal(used) {
  if (used && used === (stored() ?? state.get().login)?.secret) forgetLogin("Your login has ended.");
}

export async function signOut() {
  const ending = secret();
  forgetLogin();
  await send(ending, "DELETE", `${LOGINS}/current`).catch((error) => {
    if (error.status !== 401) forgetLogin(`${error.message} The login stays good until it expires.`);
  });
}
