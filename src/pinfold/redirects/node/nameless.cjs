// Finds an installed client that no longer names itself in its requests. One that has changed its
// paths too, and has real Vercel credentials, would otherwise pass for any other program.
"use strict";

const { existsSync, readdirSync, readFileSync, realpathSync } = require("fs");
const { createRequire } = require("module");
const { join, resolve } = require("path");

const NAMES_ITSELF = /["'`]vercel\/(?:sandbox|drives)\/(?:\$\{|\d|["'])/;

/** Where `name` is, for code in the directory `from`. */
function installed(name, from) {
  const places = createRequire(join(from, "any.js")).resolve.paths(name);
  const found = places.map((place) => join(place, name)).find((place) => existsSync(place));
  return found ? [realpathSync(found)] : [];
}

function namesItself(directory) {
  return readdirSync(directory, { withFileTypes: true }).some((entry) => {
    const path = join(directory, entry.name);
    if (entry.isDirectory()) return entry.name !== "node_modules" && namesItself(path);
    return /\.[cm]?js$/.test(entry.name) && NAMES_ITSELF.test(readFileSync(path, "utf8"));
  });
}

const starts = [process.cwd(), resolve(process.argv[1] ?? ".")];
const sandboxes = starts.flatMap((from) => installed("@vercel/sandbox", from));
const drives = [...starts, ...sandboxes].flatMap((from) => installed("@vercel/drives", from));

exports.client = [...new Set([...sandboxes, ...drives])].find((place) => !namesItself(place));
