// Sends the calls of Vercel's Sandbox and Drive clients to Pinfold, and stops any that it cannot.
// `pinfold env` has every Node, Bun and Deno program load this, so whatever only a request needs is
// loaded by the first request.
"use strict";

/** Deno gives this file only the program's permissions, and asking for more would prompt. */
function isPermitted() {
  const has = (permission) => globalThis.Deno.permissions.querySync(permission).state === "granted";
  return !globalThis.Deno || (has({ name: "env" }) && has({ name: "read", path: __dirname }));
}

/** Without its other files the redirect cannot tell one call from another. */
function closeVercelsApi() {
  const refusing = (open, addressOf) =>
    function (...given) {
      if (/^(https?:\/\/)?([\w-]+\.)*vercel\.com\b/i.test(addressOf(...given))) {
        throw new Error(`Pinfold's redirect needs --allow-env and --allow-read=${__dirname}/..`);
      }
      return Reflect.apply(open, this, given);
    };
  const tls = require("node:tls");
  globalThis.fetch = refusing(globalThis.fetch, (input) => input?.url ?? input);
  tls.connect = refusing(tls.connect, (first, host) => first?.servername ?? first?.host ?? host);
}

if (isPermitted()) {
  const fetch = globalThis.fetch;
  require("./fetch.cjs").install();
  require("./sockets.cjs").install(fetch);
  require("./placeholder.cjs").install();
  require("./jwt.cjs").install();
} else {
  closeVercelsApi();
}
