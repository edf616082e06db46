// What the preload does and leaves alone. Stand-ins for Vercel's hosts answer with the request.
import assert from "node:assert/strict";
import https from "node:https";
import { createRequire } from "node:module";
import { resolve } from "node:path";
import { Worker } from "node:worker_threads";
import { once as event } from "node:events";
import { Sandbox } from "@vercel/sandbox";
import { build } from "esbuild";
import * as undici from "undici";
import { runCases, test } from "./harness.js";

const require = createRequire(import.meta.url);
const plain = { ports: [3000], persistent: false };
const real = { token: "real-token", teamId: "team_real", projectId: "prj_real" };
const bearing = (token) => ({ headers: { authorization: `Bearer ${token}` } });
const isPreview = (url) => assert.match(url, /^http:\/\/127\./);

async function withVariables(changes, body) {
  const before = Object.keys(changes).map((name) => [name, process.env[name]]);
  Object.assign(process.env, changes);
  await body().finally(() => Object.assign(process.env, Object.fromEntries(before)));
}

test("a program's own Vercel credentials are swapped for Pinfold's", async () => {
  const { name } = await Sandbox.create({ ...plain, ...real });
  assert.equal((await Sandbox.list(real)).sandboxes[0].name, name);
});

test("the real token does not go to Pinfold", async () => {
  await withVariables({ PINFOLD_URL: "https://allowed.test" }, async () => {
    const body = JSON.stringify({ projectId: "prj_real", name: "a" });
    const options = { method: "POST", body, ...bearing("real-token") };
    const seen = await (
      await fetch("https://api.vercel.com/v2/sandboxes?teamId=team_real", options)
    ).json();
    assert.equal(seen.headers.authorization, `Bearer ${process.env.PINFOLD_TOKEN}`);
    assert.doesNotMatch(JSON.stringify(seen), /real/);
  });
});

test("other Vercel calls pass untouched", async () => {
  for (const path of [
    "/api/v2/user?teamId=team_real",
    "/api/v2/sandboxes-like",
    "/docs/v2/sandboxes",
  ]) {
    const seen = await (await fetch(`https://vercel.com${path}`, bearing("real-token"))).json();
    assert.deepEqual([seen.path, seen.headers.authorization], [path, "Bearer real-token"]);
  }
  await assert.rejects(fetch("vercel.com"), { name: "TypeError", message: /parse URL/ });
});

test("the Pinfold token is refused for other Vercel calls", async () => {
  const call = fetch("https://vercel.com/api/v2/user", bearing(process.env.PINFOLD_TOKEN));
  await assert.rejects(call, /must not be sent/);
});

test("CommonJS, a minified bundle and a worker are redirected too", async () => {
  isPreview((await require("@vercel/sandbox").Sandbox.create(plain)).domain(3000));

  const [entryPoints, outfile] = [[require.resolve("@vercel/sandbox")], resolve("bundle.cjs")];
  await build({ entryPoints, outfile, bundle: true, minify: true, platform: "node" });
  isPreview((await require(outfile).Sandbox.create(plain)).domain(3000));

  const script = `require(${JSON.stringify(require.resolve("@vercel/sandbox"))}).Sandbox.list()
    .then(({ sandboxes }) => require("worker_threads").parentPort.postMessage(sandboxes.length))`;
  assert((await event(new Worker(script, { eval: true }), "message"))[0] >= 2);
});

test("a wrapper that builds a Request is redirected", async () => {
  const wrapper = (url, options) => fetch(new Request(url, options));
  const box = await Sandbox.create({ ...plain, ...real, fetch: wrapper });
  await box.fs.writeFile("/tmp/note", "é");
  assert.equal(await box.fs.readFile("/tmp/note", "utf8"), "é");
});

test("a wait outlasts the time that fetch gives an answer", async () => {
  const box = await Sandbox.create(plain);
  const { cmdId } = await box.runCommand({ cmd: "sleep", args: ["2"], detached: true });
  const session = `https://vercel.com/api/v2/sandboxes/sessions/${box.currentSession().sessionId}`;
  const agent = new undici.Agent({ headersTimeout: 100 });
  const options = { method: "GET", dispatcher: new undici.Dispatcher1Wrapper(agent) };
  const answer = await fetch(`${session}/cmd/${cmdId}?wait=true`, options);
  assert.equal((await answer.json()).command.exitCode, 0);
});

test("so does a wait in the client's own fetch", async () => {
  const box = await Sandbox.create(plain);
  const { cmdId } = await box.runCommand({ cmd: "sleep", args: ["2"], detached: true });
  const session = `https://api.vercel.com/v2/sandboxes/sessions/${box.currentSession().sessionId}`;
  const dispatcher = new undici.Agent({ headersTimeout: 100 });
  const answer = await undici.fetch(`${session}/cmd/${cmdId}?wait=true`, { dispatcher });
  assert.equal((await answer.json()).command.exitCode, 0);
});

test("one connection carries Sandbox calls and others, each to its own server", async () => {
  const dispatcher = new undici.Client("https://api.vercel.com");
  const call = async (path, more) =>
    (await undici.fetch(`https://api.vercel.com${path}`, { dispatcher, ...more })).json();
  // It only looks like a Sandbox call, and is larger than any buffer on the way.
  const body = "GET /v2/sandboxes HTTP/1.1\r\n\r\n".padEnd(3e6, "x");
  for (let round = 0; round < 2; round++) {
    const seen = await call("/v2/user", { method: "POST", body, ...bearing("real-token") });
    assert(seen.body === body && seen.headers.authorization === "Bearer real-token");
    assert((await call("/v2/sandboxes", bearing("real-token"))).sandboxes);
  }
});

test("both kinds work through a proxy", async () => {
  const dispatcher = new undici.ProxyAgent(process.env.PROXY);
  const call = async (path) =>
    (await undici.fetch(`https://api.vercel.com${path}`, { dispatcher })).json();
  assert((await call("/v2/sandboxes")).sandboxes);
  assert.equal((await call("/v2/user")).path, "/v2/user");
});

test("another call keeps its own errors and timeouts", async () => {
  const untrusting = https.get("https://api.vercel.com/v2/user", { ca: [], agent: false });
  assert.match((await event(untrusting, "error"))[0].code, /CERT|VERIFY/);
  const headers = { "content-length": 1 };
  const options = { method: "POST", headers, timeout: 200, agent: false };
  const silent = https.request("https://api.vercel.com/v2/user", options).on("error", () => {});
  silent.flushHeaders();
  await event(silent, "timeout");
  silent.destroy();
});

test("a Pinfold token is refused in any part of another call", async () => {
  const token = `pinfold_${"0".repeat(64)}`;
  const refused = (error) => /must not be sent/.test((error.cause ?? error).message);
  const halves = [token.slice(0, 30), token.slice(30)].map((half) => Buffer.from(half));
  for (const [query, options] of [
    [`?key=${token}`, {}],
    ["", { headers: { "x-key": token } }],
    ["", { method: "POST", body: JSON.stringify(process.env) }],
    ["", { method: "POST", body: Buffer.concat(halves) }],
  ]) {
    for (const send of [fetch, undici.fetch]) {
      await assert.rejects(send(`https://api.vercel.com/v2/user${query}`, options), refused);
    }
  }
  const headers = { "content-length": token.length };
  const request = https.request("https://api.vercel.com/v2/user", { method: "POST", headers });
  request.write(halves[0], () => request.end(halves[1]));
  assert(refused((await event(request, "error"))[0]));
});

test("no other credential of Vercel's goes to Pinfold", async () => {
  await withVariables({ PINFOLD_URL: "https://allowed.test" }, async () => {
    const headers = { dpop: "real", "x-api-key": "real", cookie: "real", "x-cwd": "/" };
    const seen = await (await undici.fetch("https://api.vercel.com/v1/drives", { headers })).json();
    assert.equal(seen.headers["x-cwd"], "/");
    assert.doesNotMatch(JSON.stringify(seen), /real/);
  });
});

test("without a server a call fails, and says why", async () => {
  const call = () => fetch("https://vercel.com/api/v3/sandboxes", bearing("real-token"));
  await withVariables({ PINFOLD_URL: "" }, () => assert.rejects(call, /pinfold env/));
  await withVariables({ PINFOLD_URL: "http://127.0.0.1:1025" }, () =>
    assert.rejects(call, /Pinfold at .*1025/),
  );
  await withVariables({ PINFOLD_URL: "http://127.0.0.1:1025" }, () =>
    assert.rejects(Sandbox.list(), ({ cause }) => /Pinfold at .*1025/.test(cause.message)),
  );
});

test("other objects keep their own _client, isJwtToken and domain", async () => {
  class Other {
    constructor() {
      this._client = "kept";
      this.isJwtToken = true;
    }
    domain() {}
  }
  assert.deepEqual(
    Object.getOwnPropertyDescriptors(new Other()),
    Object.getOwnPropertyDescriptors({ _client: "kept", isJwtToken: true }),
  );
  for (const name in {}) assert.fail(name);
});

await runCases();
