// Tells which requests are a Sandbox or Drive client's, and which must not leave this process.
// A later client may change any one mark, so each of them is enough. `python/guard.py` does the same.
"use strict";

const MARKS = Object.fromEntries(
  Object.entries(require("../marks.json")).map(([name, text]) => [name, new RegExp(text, "i")]),
);
const BASE64 = new RegExp(MARKS.base64, "g");
const API_HOSTS = ["vercel.com", "api.vercel.com"];
const SERVED_PATH = /^(?:\/api)?(\/v\d+\/(?:sandboxes|drives)(?:[/?].*)?)$/;
// A shorter token is not looked for, since it would turn up by chance.
const SHORTEST_TOKEN = 16;

const bare = (host) =>
  String(host)
    .toLowerCase()
    .replace(/\.?(:\d+)?$/, "");
const isVercel = (host) => MARKS.vercelHost.test(bare(host));
const isApi = (host) => API_HOSTS.includes(bare(host));

/** The path and query below the API's base, if this is a call for Pinfold to serve. */
const servedCall = (host, path) => isApi(host) && SERVED_PATH.exec(path)?.[1];

/** Adds to the text what a JWT, a Basic login, or one inside the other holds. */
function decoded(text, depth = 2) {
  const runs = depth ? (text.match(BASE64) ?? []) : [];
  const inner = runs.map((run) => Buffer.from(run, "base64").toString("latin1")).join("\n");
  return inner ? `${text}\n${decoded(inner, depth - 1)}` : text;
}

function holdsToken(text) {
  const own = process.env.PINFOLD_TOKEN ?? "";
  return MARKS.token.test(text) || (own.length >= SHORTEST_TOKEN && text.includes(own));
}

function isPinfolds(token) {
  try {
    return "pinfold" in JSON.parse(Buffer.from(token.split(".")[1], "base64url"));
  } catch {
    return token.startsWith("pinfold_");
  }
}

function isOurs(host) {
  if (MARKS.loopback.test(host)) return true;
  try {
    return bare(new URL(process.env.PINFOLD_URL).host) === host;
  } catch {
    return false; // No server is set.
  }
}

const stopped = (what) =>
  new Error(
    `Pinfold stopped ${what}. To use Vercel, open a shell where \`pinfold env\` has not run.`,
  );
const leak = (host) => stopped(`a request: a Pinfold token must not be sent to ${bare(host)}`);

/** Why a request must not be sent, if it must not. `headers` has a line for each. */
function refusal(authority, path, headers) {
  const host = bare(authority);
  const atVercel = isVercel(host);
  if (!atVercel && isOurs(host)) return undefined;
  const head = decoded(`${path}\n${headers}`);
  const [hasToken, hasPath] = [holdsToken(head), MARKS.sandboxPath.test(path)];
  const hints = hasToken + hasPath + MARKS.teamQuery.test(path);
  const byAddress = atVercel
    ? !MARKS.customersHost.test(host) && (hasPath || MARKS.sandboxHost.test(host))
    : hints > 1;
  if (byAddress || MARKS.agent.test(`\n${headers}`)) {
    return stopped(
      `a Sandbox or Drive call to ${host}, which it cannot redirect to PINFOLD_URL. ` +
        "Upgrade Pinfold, or use an older version of the client",
    );
  }
  if (MARKS.placeholder.test(head)) {
    return stopped(
      `a request to ${host} that had the placeholder for VERCEL_OIDC_TOKEN as its token`,
    );
  }
  if (atVercel && hasToken) return leak(host);
  const nameless = (atVercel || hints > 0) && require("./nameless.cjs").client;
  if (!nameless) return undefined;
  return stopped(
    `a request to ${host}, because it cannot tell which requests come from ${nameless}. ` +
      "Upgrade Pinfold, or use an older version of the client",
  );
}

/** A function for each piece of a body in turn, which returns why it must not be sent. */
function bodyWatcher(host) {
  let tail = "";
  return (piece) => {
    const text = tail + piece;
    tail = text.slice(-Math.max(128, process.env.PINFOLD_TOKEN?.length ?? 0));
    return holdsToken(text) ? leak(host) : undefined;
  };
}

module.exports = { isVercel, isApi, isPinfolds, servedCall, refusal, bodyWatcher };
