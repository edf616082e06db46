// Narrow tokens in the JS client. TOKENS has them by name, each for the sandbox `shared` or wider.
import assert from "node:assert/strict";
import { Drive, Sandbox } from "@vercel/sandbox";
import { once, refusal, runCases, sh, test } from "./harness.js";

const tokens = JSON.parse(process.env.TOKENS);
const as = (name) => ({ token: tokens[name], teamId: "any", projectId: "any" });
const opened = (name) => once(() => Sandbox.get({ name: "shared", ...as(name) }));
const [coder, reviewer, admin, reader] = ["coder", "reviewer", "sandbox", "reader"].map(opened);

async function forbidden(calls) {
  for (const call of calls) await assert.rejects(call, refusal(403, "forbidden"), String(call));
}

test("a user's token acts as that user alone", async () => {
  const [box, other] = [await coder(), await reviewer()];
  assert.equal(await sh(box, "echo $(id -un) $PWD"), "coder /home/coder");
  await box.writeFiles([{ path: "/home/coder/draft", content: Buffer.from("mine") }]);
  assert.equal(await sh(box, "stat -c %U draft"), "coder");
  await assert.rejects(other.readFile({ path: "/home/coder/draft" }), refusal(400, "file_error"));
  assert.notEqual((await box.asUser("reviewer").runCommand("true")).exitCode, 0);
  await forbidden([
    () => box.runCommand({ cmd: "id", sudo: true }),
    () => box.createUser("third"),
    () => box.updateNetworkPolicy("allow-all"),
    () => box.snapshot(),
    () => box.stop(),
    () => Sandbox.create(as("coder")),
  ]);
});

test("a user's token sees no other user's commands", async () => {
  const secret = await (
    await reviewer()
  ).runCommand({ cmd: "sleep", args: ["601"], detached: true });
  const box = await coder();
  await assert.rejects(box.getCommand(secret.cmdId), ({ response }) =>
    [403, 404].includes(response.status),
  );
  assert.doesNotMatch(await sh(box, "ps -eo args"), /sleep 601/);
  assert.match(await sh(await admin(), "ps -eo args"), /sleep 601/);
  await secret.kill();
});

test("a user's limits hold for its token and for asUser", async () => {
  const allocate = ["-c", "b'x' * (200 << 20)"];
  const fork = ["-c", "for n in $(seq 40); do sleep 1 >&- 2>&- & done; wait"];
  // Less Python's own start, which is long under emulation.
  const quota =
    "import time; end, used = time.time() + 1, time.process_time()\n" +
    "while time.time() < end: pass\nprint(time.process_time() - used)";
  for (const limited of [await coder(), (await admin()).asUser("coder")]) {
    assert.equal((await limited.runCommand("python3", allocate)).exitCode, 137);
    assert(Number(await (await limited.runCommand("python3", ["-c", quota])).stdout()) < 0.75);
    // The shell complains, unless it is killed first.
    assert.match(await (await limited.runCommand("sh", fork)).stderr(), /fork|too many/i);
    await sh(await admin(), "while pgrep -u coder; do pkill -KILL -u coder; sleep 0.05; done", {
      sudo: true,
    });
  }
  assert.equal((await (await reviewer()).runCommand("python3", allocate)).exitCode, 0);
});

test("a sandbox's token administers that sandbox alone", async () => {
  const box = await admin();
  assert.equal(await sh(box, "id -un", { sudo: true }), "root");
  await box.extendTimeout(1000);
  await forbidden([
    () => Sandbox.get({ name: "neighbour", ...as("sandbox") }),
    () => Sandbox.list(as("sandbox")),
    () => Drive.getOrCreate({ name: "new", ...as("sandbox") }),
    () => box.updateNetworkPolicy("allow-all"),
    () => box.delete(),
  ]);
});

test("a read-only token looks and changes nothing", async () => {
  const box = await reader();
  assert.equal((await Sandbox.list(as("reader"))).sandboxes.length, 2);
  assert.match(await box.fs.readFile("/etc/passwd", "utf8"), /^coder:/m);
  await forbidden([
    () => box.runCommand("true"),
    () => box.fs.writeFile("new", ""),
    () => box.stop(),
    () => Sandbox.create(as("reader")),
  ]);
});

test("a narrow JWT in VERCEL_OIDC_TOKEN is not traded for the shell's wider token", async () => {
  process.env.VERCEL_OIDC_TOKEN = tokens.coderJwt;
  assert.equal(await sh(await Sandbox.get({ name: "shared" }), "id -un"), "coder");
});

await runCases();
