import assert from "node:assert/strict";
import { PassThrough, Readable } from "node:stream";
import { text } from "node:stream/consumers";
import { Sandbox, SandboxUserAlreadyExistsError, StreamError } from "@vercel/sandbox";
import WebSocket from "ws";
import { firstOutput, once, refusal, sh, test } from "./harness.js";

const shared = once(() => Sandbox.create());
const start = (box, script, more) =>
  box.runCommand({ cmd: "sh", args: ["-c", script], detached: true, ...more });

test("a command has its output, status, directory and environment", async () => {
  const box = await shared();
  const args = ["-c", 'echo "$PWD $A $0"; echo é🙂 >&2; exit 3', "two words"];
  const done = await box.runCommand({ cmd: "sh", args, cwd: "/tmp", env: { A: "a" } });
  assert.deepEqual([await done.stdout(), await done.stderr()], ["/tmp a two words\n", "é🙂\n"]);
  assert.deepEqual([done.exitCode, done.cwd, await done.wait()], [3, "/tmp", done]);
  assert(done.startedAt <= Date.now() && done.durationMs >= 0);
  await assert.rejects(done.writeStdin("late"), /already finished/);
  await assert.rejects(done.closeStdin(), /already finished/);
  assert.equal(
    await sh(box, "echo $USER $SUDO_USER $A", { sudo: true, env: { A: "a" } }),
    "root ubuntu a",
  );
  await assert.rejects(box.runCommand("no-such-program"), refusal(400, "executable_not_found"));
});

test("output streams, and is replayed whole for any reader", async () => {
  const box = await shared();
  const stdout = new PassThrough();
  const args = ["-c", "yes 🙂é | head -n 100000"];
  const { cmdId } = await box.runCommand({ cmd: "sh", args, stdout });
  assert.equal(await text(stdout.end()), "🙂é\n".repeat(100_000));
  assert.equal(await (await box.getCommand(cmdId)).output(), "🙂é\n".repeat(100_000));
});

test("kill and timeoutMs end a command", async () => {
  const box = await shared();
  const sleeper = await box.runCommand({ cmd: "sleep", args: ["600"], detached: true });
  assert.equal(sleeper.exitCode, null);
  await sleeper.kill("SIGTERM");
  assert.equal((await sleeper.wait()).exitCode, 143);
  assert.equal((await box.runCommand("sleep", ["600"], { timeoutMs: 100 })).exitCode, 137);
});

test("a caller that gives up leaves the command running", async () => {
  const [box, stop] = [await shared(), new AbortController()];
  let command;
  const onStart = (started) => ((command = started), stop.abort());
  await assert.rejects(
    box.runCommand({ cmd: "sleep", args: ["600"], signal: stop.signal, onStart }),
  );
  await command.kill("SIGHUP");
  assert.equal((await command.wait()).exitCode, 129);
});

test("stdin takes writes and streams", async () => {
  const box = await shared();
  const counter = await start(box, "wc -c", { stdin: true });
  await counter.writeStdin(new Uint8Array(1_500_000));
  await counter.writeStdin("é");
  await counter.closeStdin();
  assert.equal(await counter.stdout(), "1500002\n");
  assert.equal(await sh(box, "rev", { stdin: Readable.from(["ab", "c\n"]) }), "cba");
  assert.equal(await sh(box, "head -c 1", { stdin: Readable.from([Buffer.alloc(2e6, "x")]) }), "x");
  assert.equal(await sh(box, "cat"), "");
});

test("a stop ends the commands that run", async () => {
  const box = await Sandbox.create({ persistent: false });
  const logs = (await start(box, "echo up; sleep 600")).logs();
  await logs.next();
  await box.stop();
  const ending = await logs.next().catch((error) => error);
  assert(ending.done || ending instanceof StreamError);
});

test("openInteractive gives a terminal", async () => {
  const { url, token } = await (await shared()).openInteractive();
  const socket = new WebSocket(`${url}?token=${encodeURIComponent(token)}`);
  const opening = { type: "start", command: "stty", args: ["size"], env: [], cols: 91, rows: 17 };
  const seen = { true: "", false: "" };
  socket.on("open", () => socket.send(JSON.stringify(opening)));
  socket.on("message", (data, isBinary) => (seen[isBinary] += data));
  await new Promise((resolve, reject) => socket.on("close", resolve).on("error", reject));
  assert.equal(seen.true, "17 91\r\n");
  assert.equal(JSON.parse(seen.false).code, 0);
});

test("users have private homes and no sudo", async () => {
  const box = await shared();
  assert.deepEqual(await box.getDefaultUser(), { username: "ubuntu", group: "ubuntu" });
  const [ann, bob] = [await box.createUser("ann"), await box.createUser("bob")];
  await assert.rejects(box.createUser("ann"), SandboxUserAlreadyExistsError);
  assert.equal(
    await sh(ann, "echo $(id -un) $HOME $PWD $A", { env: { A: "a" } }),
    "ann /home/ann /home/ann a",
  );

  await ann.mkDir("notes");
  await ann.writeFiles([{ path: "notes/deep/a", content: Buffer.from([0, 255]) }]);
  assert.equal(await sh(ann, "stat -c %U notes notes/deep/a"), "ann\nann");
  assert.deepEqual(
    await box.asUser("ann").readFileToBuffer({ path: "notes/deep/a" }),
    Buffer.from([0, 255]),
  );
  assert.equal(await ann.readFile({ path: "missing" }), null);
  assert.match(await ann.downloadFile({ path: "notes/deep/a" }, { path: "anns" }), /anns$/);
  await assert.rejects(bob.readFile({ path: "/home/ann/notes/deep/a" }), /Permission denied/);
  assert.notEqual((await bob.runCommand("sudo", ["-n", "true"])).exitCode, 0);

  const sleeper = await start(ann, "echo up; exec sleep 600");
  await firstOutput(sleeper);
  assert.doesNotMatch(await sh(bob, "ps -eo args"), /sleep 600/);
  await sleeper.kill("SIGKILL");
  assert.equal((await sleeper.wait()).exitCode, 137);
  assert.equal(await sh(box, "pgrep -u ann || true", { sudo: true }), "");
});

test("a group shares a directory with its members alone", async () => {
  const box = await shared();
  const [cy, di] = [await box.createUser("cy"), await box.createUser("di")];
  const { sharedDir } = await box.createGroup("team");
  await cy.addToGroup("team");
  await di.addToGroup("team");
  await sh(cy, `echo plan > ${sharedDir}/plan`);
  assert.equal(await sh(di, `cat ${sharedDir}/plan; stat -c %G ${sharedDir}/plan`), "plan\nteam");
  await di.removeFromGroup("team");
  await assert.rejects(sh(di, `cat ${sharedDir}/plan`), /Permission denied/);
});
