// Sends the Vercel Sandbox API's calls to Pinfold. `pinfold env` has every Node program load this,
// so whatever only a Sandbox call needs is loaded by the first such call.
"use strict";

const { channel } = require("diagnostics_channel");

const VERCEL = /^(?:[^.]+\.)*vercel\.(?:com|sh)\.?$/;
const SANDBOX_PATH = /^(?:\/api)?(\/v\d+\/sandboxes(?:[/?].*)?)$/;
const SANDBOX_HOSTS = ["vercel.com", "api.vercel.com"];

let redirect;

/** The path and query below the API's base, if this is a Sandbox call. */
const sandboxCall = (host, path) => SANDBOX_HOSTS.includes(host) && SANDBOX_PATH.exec(path)?.[1];

function wrapFetch(fetch) {
  const wrapped = function (input, init) {
    const address = String(input?.url ?? input);
    if (redirect?.isHealthProbe(address)) return redirect.health(fetch);
    const url = /vercel\./i.test(address) && parse(address);
    if (url && VERCEL.test(url.hostname)) {
      const call = sandboxCall(url.hostname, url.pathname + url.search);
      if (call) return (redirect ??= require("./redirect.cjs")).send(fetch, call, input, init);
      const token = process.env.PINFOLD_TOKEN;
      const sent = new Headers(init?.headers ?? input.headers).get("authorization");
      if (token && sent?.includes(token)) {
        return Promise.reject(new Error(`PINFOLD_TOKEN must not be sent to ${url.hostname}.`));
      }
    }
    return Reflect.apply(fetch, this, arguments);
  };
  return Object.defineProperties(wrapped, Object.getOwnPropertyDescriptors(fetch));
}

function parse(address) {
  try {
    return new URL(address);
  } catch {
    return undefined; // `fetch` has its own words for that.
  }
}

/** A call made with some other `fetch` cannot be redirected, so it must fail. */
function refuseOtherRoutes() {
  const refusal = () =>
    new Error(
      "Pinfold stopped a Sandbox call to Vercel that did not use Node's global fetch. " +
        "Leave out the client's `fetch` option, or have it call PINFOLD_URL.",
    );
  const fromUndici = ({ request }) => {
    if (!sandboxCall(parse(request.origin)?.hostname, request.path)) return;
    // Undici calls one of these before it writes. Should a later one not, there is no route or token.
    request.onConnect = request.onRequestStart = () => {
      throw refusal();
    };
    Object.assign(request, { path: "/", headers: Array.isArray(request.headers) ? [] : "" });
  };
  const fromHttp = ({ request }) => {
    if (sandboxCall(request.host, request.path)) request.destroy(refusal());
  };
  return Object.entries({
    "undici:request:create": fromUndici,
    "http.client.request.created": fromHttp,
    "http.client.request.start": fromHttp,
  }).map(([name, subscriber]) => {
    const subscribed = channel(name);
    subscribed.subscribe(subscriber);
    return subscribed;
  });
}

/**
 * Loaders of `.env` files leave alone a variable that is set, so the placeholder would hide the
 * real token that other Vercel services need. Inherited, it is read only when there is no other.
 */
function demotePlaceholder() {
  const { header, claims, signature } = require("../placeholder.json");
  const encode = (part) => Buffer.from(JSON.stringify(part)).toString("base64url");
  const placeholder = `${encode(header)}.${encode(claims)}.${signature}`;
  if ((process.env.VERCEL_OIDC_TOKEN || placeholder) !== placeholder) return;
  delete process.env.VERCEL_OIDC_TOKEN;
  // Node has read these already, while the variable was still set. The last one wins.
  const files = process.execArgv.flatMap((option, index) => {
    const match = /^--env-file(?:-if-exists)?(?:=(.*))?$/.exec(option);
    return match ? [match[1] ?? process.execArgv[index + 1]] : [];
  });
  for (const file of files.reverse()) {
    try {
      process.loadEnvFile(file);
    } catch {
      // It is optional and missing, or this Node cannot read one again.
    }
  }
  const inherited = Object.create(Object.getPrototypeOf(process.env));
  Object.setPrototypeOf(process.env, Object.assign(inherited, { VERCEL_OIDC_TOKEN: placeholder }));
}

if (typeof globalThis.fetch === "function") globalThis.fetch = wrapFetch(globalThis.fetch);
// Exported because Node 18 collects a channel that nothing refers to.
module.exports = refuseOtherRoutes();
demotePlaceholder();
