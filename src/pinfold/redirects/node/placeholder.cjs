// Keeps the placeholder in VERCEL_OIDC_TOKEN usable in this process, and in no other.
//
// In the environment it ends in a character that no HTTP library will put in a header, so a client
// that runs without the redirect fails before it connects.
"use strict";

const children = require("child_process");
const { header, claims, signature, unsendable } = require("../placeholder.json");

const NAME = "VERCEL_OIDC_TOKEN";
const encode = (part) => Buffer.from(JSON.stringify(part)).toString("base64url");
const USABLE = `${encode(header)}.${encode(claims)}.${signature}`;

const isReal = (token) => Boolean(token) && !token.startsWith(USABLE);

/**
 * Loaders of `.env` files leave alone a variable that is set, so the placeholder would hide the
 * real token that other Vercel services need. Inherited, it is read only when there is no other.
 */
function demote() {
  delete process.env[NAME];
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
  Object.setPrototypeOf(process.env, Object.assign(inherited, { [NAME]: USABLE }));
}

/** Deno's variables inherit nothing, and a change to one would reach its children. */
function disguise() {
  const get = (env, name) => (name === NAME && !isReal(env[name]) ? USABLE : env[name]);
  process.env = new Proxy(process.env, { get });
}

/** A child needs it even if `{ ...process.env }` lost it, or it would use the user's login. */
const needsPlaceholder = (token, server) => (token ? !isReal(token) : Boolean(server));

function restoreForChildren() {
  const { spawn } = children.ChildProcess.prototype;
  children.ChildProcess.prototype.spawn = function (options) {
    const pairs = options?.envPairs ?? [];
    const pairOf = (name) => pairs.find((pair) => pair.startsWith(`${name}=`));
    const given = pairOf(NAME);
    if (needsPlaceholder(given?.slice(NAME.length + 1), pairOf("PINFOLD_URL"))) {
      options.envPairs = [
        ...pairs.filter((pair) => pair !== given),
        `${NAME}=${USABLE}${unsendable}`,
      ];
    }
    return spawn.call(this, options);
  };
  for (const name of ["spawnSync", "execSync", "execFileSync"]) {
    const run = children[name];
    children[name] = function (command, ...rest) {
      const found = rest.findIndex(
        (each) => each && typeof each === "object" && !Array.isArray(each),
      );
      const place = found >= 0 ? found : Number(Array.isArray(rest[0]));
      const env = rest[place]?.env ?? process.env;
      if (needsPlaceholder(env[NAME], env.PINFOLD_URL)) {
        const restored = { [NAME]: USABLE + unsendable };
        for (const key in env) if (key !== NAME) restored[key] = env[key];
        rest[place] = { ...rest[place], env: restored };
      }
      return run.call(this, command, ...rest);
    };
  }
}

exports.install = () => {
  if (isReal(process.env[NAME])) return;
  if (process.versions.deno) disguise();
  else demote();
  restoreForChildren();
};
