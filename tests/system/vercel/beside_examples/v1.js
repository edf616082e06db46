// What @vercel/sandbox 1.x offers beyond the calls that the OpenAI Agents SDK makes.
import assert from "node:assert/strict";
import { Sandbox, Snapshot } from "@vercel/sandbox";

const policy = (value) => ({ allow: { "a.test": [{ transform: [{ headers: { key: value } }] }] } });
const box = await Sandbox.create({
  ports: [3000],
  timeout: 60_000,
  networkPolicy: policy("secret"),
});
assert.deepEqual(box.networkPolicy, policy("<redacted>"));
assert.match(box.domain(3000), /^http:\/\/127\./);
assert.deepEqual(await box.updateNetworkPolicy({ allow: ["b.test"] }), { allow: ["b.test"] });
await box.extendTimeout(1000);
assert.equal((await Sandbox.get({ sandboxId: box.sandboxId })).timeout, 61_000);

const sleeper = await box.runCommand({ cmd: "sleep", args: ["600"], detached: true });
await (await box.getCommand(sleeper.cmdId)).kill();
assert.equal((await sleeper.wait()).exitCode, 143);

await box.writeFiles([{ path: "note", content: Buffer.from("kept") }]);
const { snapshotId } = await box.snapshot();
const copy = await Sandbox.create({ source: { type: "snapshot", snapshotId } });
assert.equal(String(await copy.readFileToBuffer({ path: "note" })), "kept");
assert.equal((await copy.stop({ blocking: true })).status, "stopped");
await assert.rejects(copy.runCommand("true"), ({ response }) => response.status === 410);

const first = (await Sandbox.list({ limit: 1 })).json;
const second = (await Sandbox.list({ limit: 1, until: first.pagination.next })).json;
assert.deepEqual([first.sandboxes[0].id, second.sandboxes[0].id], [copy.sandboxId, box.sandboxId]);
assert.equal((await Snapshot.list()).json.snapshots[0].sourceSandboxId, box.sandboxId);
const snapshot = await Snapshot.get({ snapshotId });
await snapshot.delete();
assert.equal(snapshot.status, "deleted");
