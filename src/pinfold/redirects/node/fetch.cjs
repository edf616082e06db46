// Redirects the runtime's own `fetch`. In Bun and Deno it is native, and opens no socket that
// `sockets.cjs` could see.
"use strict";

const isNative = Boolean(process.versions.bun || process.versions.deno);

let redirect;

function parse(address) {
  try {
    return new URL(address);
  } catch {
    return undefined; // `fetch` has its own words for that.
  }
}

/** Returns the content of a body, if that can be read without using it up. */
function textOf(body) {
  if (typeof body === "string" || body instanceof URLSearchParams) return String(body);
  const isBytes = ArrayBuffer.isView(body) || body instanceof ArrayBuffer;
  // Node's fetch writes to a socket, where its bytes are checked without this copy.
  return isNative && isBytes ? new TextDecoder().decode(body) : "";
}

function refusal(marks, url, input, init) {
  let headers;
  try {
    headers = [...new Headers(init?.headers ?? input.headers)];
  } catch (error) {
    return error; // As `fetch` would reject.
  }
  const lines = headers.map(([name, value]) => `${name}: ${value}`).join("\n");
  return (
    marks.refusal(url.host, url.pathname + url.search, lines) ??
    (marks.isVercel(url.host) ? marks.bodyWatcher(url.host)(textOf(init?.body)) : undefined)
  );
}

function wrap(fetch) {
  const wrapped = function (input, init) {
    const address = String(input?.url ?? input);
    if (redirect?.isHealthProbe(address)) return redirect.health(fetch);
    const url = (isNative || /vercel/i.test(address)) && parse(address);
    if (url && url.host) {
      const marks = require("./marks.cjs");
      const call = marks.servedCall(url.host, url.pathname + url.search);
      if (call) return (redirect ??= require("./redirect.cjs")).send(fetch, call, input, init);
      const refused = refusal(marks, url, input, init);
      if (refused) return Promise.reject(refused);
    }
    return Reflect.apply(fetch, this, arguments);
  };
  for (const [name, property] of Object.entries(Object.getOwnPropertyDescriptors(fetch))) {
    Reflect.defineProperty(wrapped, name, property);
  }
  return wrapped;
}

exports.install = () => {
  if (typeof globalThis.fetch === "function") globalThis.fetch = wrap(globalThis.fetch);
  // Bun answers an import of undici with its own, whose `fetch` is the native one.
  if (process.versions.bun) require("undici").fetch = globalThis.fetch;
};
