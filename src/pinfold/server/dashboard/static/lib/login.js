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
export async function signIn(credential) {
  if (!/^[!-~]+$/.test(credential)) throw new Error("That has a character that no token has.");
  const login = await (await send(credential, "POST", LOGINS)).json();
  localStorage.setItem(KEY, JSON.stringify(login));
  state.set({ login });
}

export async function signInFromLink() {
  const code = location.hash.match(/^#code=(\w+)$/)?.[1];
  if (!code) return;
  location.replace("#/");
  await signIn(code).catch((error) => state.set({ ...state.get(), problem: error.message }));
}

export function forgetLogin(problem) {
  localStorage.removeItem(KEY);
  state.set({ login: null, problem });
}

export async function signOut() {
  const ending = secret();
  forgetLogin();
  await send(ending, "DELETE", `${LOGINS}/current`).catch((error) => {
    if (error.status !== 401) forgetLogin(`${error.message} The login stays good until it expires.`);
  });
}
