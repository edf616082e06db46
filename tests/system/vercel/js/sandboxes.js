import assert from "node:assert/strict";
import { APIError, Sandbox, defineSandboxProxy } from "@vercel/sandbox";
import { firstOutput, refusal, sh, test, used } from "./harness.js";

const DAY = 86_400_000;
const isRecent = (date) => Math.abs(Date.now() - date.getTime()) < 600_000;

test("create takes every option and reads it back", async () => {
  const keepLastSnapshots = { count: 2, expiration: DAY, deleteEvicted: false };
  const box = await Sandbox.create({
    name: "options",
    image: "vercel/sandbox/universal:latest",
    timeout: 120_000,
    resources: { vcpus: 1 },
    env: { GREETING: "hello" },
    tags: { team: "a" },
    region: "sfo1",
    failoverRegions: ["iad1"],
    networkPolicy: "deny-all",
    snapshotExpiration: 2 * DAY,
    keepLastSnapshots,
  });
  const common = { status: "running", cwd: "/vercel", vcpus: 1, memory: 2048, timeout: 120_000 };
  Object.assign(common, { region: "sfo1", networkPolicy: "deny-all" });
  Object.assign(common, { runtime: undefined, sourceSnapshotId: undefined });
  const own = { name: "options", persistent: true, tags: { team: "a" }, failoverRegions: ["iad1"] };
  Object.assign(own, { snapshotExpiration: 2 * DAY, keepLastSnapshots, networkId: undefined });
  for (const [name, value] of Object.entries({ ...common, ...own })) {
    assert.deepEqual(box[name], value, name);
  }
  const session = box.currentSession();
  for (const [name, value] of Object.entries(common)) assert.deepEqual(session[name], value, name);
  for (const name of ["createdAt", "updatedAt", "statusUpdatedAt"]) assert(isRecent(box[name]));
  for (const name of ["createdAt", "updatedAt", "requestedAt", "startedAt"]) {
    assert(isRecent(session[name]), name);
  }
  assert.equal(box.expiresAt - session.startedAt, 120_000);
  assert(box.image && box.interactivePort);
  assert.equal(await sh(box, "echo $GREETING $(id -un) $HOME"), "hello ubuntu /vercel");
  await assert.rejects(Sandbox.create({ name: "options" }), refusal(400, "name_taken"));
  await assert.rejects(Sandbox.create({ networkId: "net_1" }), /networkId.*Secure Compute/);
});

test("a runtime has the older user and directory", async () => {
  // Version 5 has no `runtime`, and an image of that name is the same thing.
  const option = "runtime" in Sandbox.prototype ? "runtime" : "image";
  const box = await Sandbox.create({ [option]: "node22", persistent: false });
  assert.equal(box[option], "node22");
  assert.match(
    await sh(box, "echo $(id -un) $PWD $(node -v)"),
    /^vercel-sandbox \/vercel\/sandbox v22/,
  );
  await box[Symbol.asyncDispose]();
  assert.equal(box.status, "stopped");
});

test("stop saves files and usage, and the next call resumes", async () => {
  let resumes = 0;
  const box = await Sandbox.create({ onResume: async () => void resumes++ });
  await sh(box, "echo kept > /tmp/note");
  const first = box.currentSession();
  const { snapshot } = await box.stop();
  assert.equal(box.currentSnapshotId, snapshot.id);
  assert(isRecent(first.requestedStopAt) && isRecent(first.stoppedAt));
  assert.equal(first.abortedAt, undefined);
  assert.equal(box.totalDurationMs, first.duration);
  assert.equal(box.totalActiveCpuDurationMs, box.activeCpuUsageMs);
  assert.deepEqual(box.networkTransfer, {
    ingress: box.totalIngressBytes,
    egress: box.totalEgressBytes,
  });
  await assert.rejects(first.runCommand("true"), refusal(410, "sandbox_stopped"));

  const notes = await Promise.all([1, 2, 3].map(() => sh(box, "cat /tmp/note")));
  assert.deepEqual(
    [notes, resumes, box.sourceSnapshotId],
    [["kept", "kept", "kept"], 1, snapshot.id],
  );
  const sessions = await (await box.listSessions({ limit: 1, sortOrder: "asc" })).toArray();
  assert.deepEqual(
    sessions.map(({ id }) => id),
    [first.sessionId, box.currentSession().sessionId],
  );
});

test("get resumes only when asked", async () => {
  await (await Sandbox.create({ name: "sleeper" })).stop();
  assert.equal((await Sandbox.get({ name: "sleeper", resume: false })).status, "stopped");
  assert.equal((await Sandbox.get({ name: "sleeper", resume: true })).status, "running");
  const missing = await Sandbox.get({ name: "nobody" }).catch((error) => error);
  assert(missing instanceof APIError && refusal(404, "not_found")(missing));
  assert.equal(missing.sandboxName, "nobody");
});

test("getOrCreate creates once, and again when nothing is left to resume", async () => {
  let created = 0;
  const options = {
    name: "once",
    persistent: false,
    resume: true,
    onCreate: async () => void created++,
  };
  await Sandbox.getOrCreate(options);
  await (await Sandbox.getOrCreate(options)).stop();
  assert.equal(created, 1);
  await (await Sandbox.getOrCreate(options)).delete();
  assert.equal(created, 2);
  await assert.rejects(Sandbox.get({ name: "once" }), refusal(404));
});

test("list filters, sorts and pages", async () => {
  for (const name of ["list-b", "list-a", "list-c"]) {
    await Sandbox.create({ name, image: "default", tags: { last: String(name === "list-c") } });
  }
  const names = async (query) =>
    (await (await Sandbox.list(query)).toArray()).map(({ name }) => name);
  const byName = { sortBy: "name", sortOrder: "asc", namePrefix: "list-", limit: 2 };
  assert.deepEqual(await names(byName), ["list-a", "list-b", "list-c"]);
  assert.deepEqual(await names({ tags: { last: "false" } }), ["list-a", "list-b"]);
  assert.equal((await names({ sortBy: "statusUpdatedAt" }))[0], "list-c");
});

test("update and extendTimeout change it, each once", async () => {
  const box = await Sandbox.create({
    timeout: 60_000,
    ports: [3000],
    keepLastSnapshots: { count: 1 },
  });
  await box.extendTimeout(30_000);
  await box.update({ timeout: 200_000, resources: { vcpus: 1 }, tags: { a: "b" }, ports: [] });
  await box.update({ persistent: false, keepLastSnapshots: null, networkId: null });
  assert.deepEqual(box.routes, []);
  const seen = await Sandbox.get({ name: box.name });
  assert.deepEqual(
    [seen.currentSession().timeout, seen.vcpus, seen.tags, seen.persistent, seen.keepLastSnapshots],
    [200_000, 1, { a: "b" }, false, undefined],
  );
  await assert.rejects(box.extendTimeout(5 * DAY), refusal(400, "sandbox_timeout_invalid"));
});

test("domain gives a URL that reaches the port", async () => {
  const box = await Sandbox.create({ ports: [3000] });
  const serve =
    "http.createServer((_, out) => out.end('inside')).listen(3000, () => console.log('up'))";
  const server = await box.runCommand({ cmd: "node", args: ["-e", serve], detached: true });
  await firstOutput(server);
  assert.equal(await (await fetch(box.domain(3000))).text(), "inside");
  assert.equal(box.currentSession().domain(3000), box.routes[0].url);
  assert.throws(() => box.domain(3001), /No route for port 3001/);
});

test("a policy allows, denies and brokers, and changes at once", async () => {
  const match = { path: { startsWith: "/private" }, method: ["GET"] };
  const transform = (value) => [{ headers: { "x-key": value } }];
  const box = await Sandbox.create({
    networkPolicy: {
      allow: {
        "allowed.test": [
          { match, transform: transform("s3cret") },
          { match: { path: { exact: "/tea" } }, response: { statusCode: 418 } },
        ],
      },
      subnets: { deny: ["203.0.113.200/32"] },
    },
  });
  assert.deepEqual(box.networkPolicy, {
    allow: { "allowed.test": [{ match, transform: transform("<redacted>") }] },
    subnets: { deny: ["203.0.113.200/32"] },
  });
  const status = (url) => sh(box, `curl -so /dev/null -w '%{http_code}' ${url} || true`);
  assert.equal(await status("https://allowed.test/private"), "200");
  assert.equal(await status("https://allowed.test/tea"), "418");
  assert.equal(await status("https://other.test/"), "000");
  assert.deepEqual(await box.updateNetworkPolicy({ allow: ["other.test"] }), {
    allow: ["other.test"],
  });
  assert.equal(await status("https://other.test/"), "200");
  await box.update({ networkPolicy: "deny-all" });
  assert.equal(await status("https://other.test/"), "000");
});

test("forwardURL sends requests to a proxy, whose token defineSandboxProxy refuses", async () => {
  const allow = { "allowed.test": [{ forwardURL: "https://other.test/proxy" }] };
  const box = await Sandbox.create({ networkPolicy: { allow } });
  const { path, headers } = JSON.parse(await sh(box, "curl -sS https://allowed.test/page"));
  assert.deepEqual([path, headers["vercel-forwarded-host"]], ["/proxy/page", "allowed.test"]);
  const proxy = defineSandboxProxy(async () => new Response("trusted"));
  used.add("defineSandboxProxy");
  assert.equal((await proxy(new Request(`https://other.test${path}`, { headers }))).status, 403);
});

test("a source is fetched", async () => {
  const box = await Sandbox.create({
    source: { type: "tarball", url: "https://allowed.test/source.tgz" },
  });
  assert.equal(await sh(box, "cat README"), "from the tarball");
});
