import assert from "node:assert/strict";
import { Drive, Sandbox, Snapshot } from "@vercel/sandbox";
import { refusal, sh, test } from "./harness.js";

const DAY = 86_400_000;
const ids = async (list) => (await (await list).toArray()).map(({ id }) => id);

test("a snapshot stops the session and starts other sandboxes", async () => {
  const box = await Sandbox.create();
  await sh(box, "echo one > note");
  const session = box.currentSession();
  const { snapshotId } = await box.snapshot({ expiration: DAY });
  assert.equal(box.status, "stopped");
  assert(session.snapshottedAt >= session.startedAt);

  const snapshot = await Snapshot.get({ snapshotId });
  assert.deepEqual(
    [snapshot.sourceSessionId, snapshot.status, snapshot.regions],
    [session.sessionId, "created", ["iad1"]],
  );
  assert(snapshot.sizeBytes > 0 && snapshot.updatedAt >= snapshot.createdAt);
  assert(Math.abs(snapshot.expiresAt - snapshot.createdAt - DAY) < 60_000);
  const source = { type: "snapshot", snapshotId };
  assert.equal(await sh(await Sandbox.create({ source }), "cat note"), "one");

  await snapshot.delete();
  assert.equal(snapshot.status, "deleted");
  await assert.rejects(Sandbox.create({ source }), refusal(410, "snapshot_not_found"));
});

test("snapshots form a tree that a sandbox can go back in", async () => {
  const box = await Sandbox.create();
  const taken = [];
  for (const word of ["one", "two", "three"]) {
    await sh(box, `echo ${word} > note`);
    taken.push((await box.snapshot({ expiration: 0 })).snapshotId);
  }
  assert.deepEqual(await ids(box.listSnapshots({ limit: 2, sortOrder: "asc" })), taken);
  assert.deepEqual(await ids(Snapshot.list({ name: box.name })), taken.toReversed());
  const walk = async (snapshotId, sortOrder) =>
    (await (await Snapshot.tree({ snapshotId, sortOrder, limit: 1 })).toArray()).map(
      (node) => node.snapshot.id,
    );
  assert.deepEqual(await walk(taken[2], "desc"), [taken[1], taken[0]]);
  assert.deepEqual(await walk(taken[0], "asc"), [taken[1], taken[2]]);

  await box.update({ currentSnapshotId: taken[0] });
  assert.equal(await sh(box, "cat note"), "one");
  await box.delete({ deleteOrphanSnapshots: true });
  assert.equal((await Snapshot.get({ snapshotId: taken[1] })).status, "deleted");
});

test("a fork starts from the current snapshot and inherits the configuration", async () => {
  const box = await Sandbox.create({ env: { A: "a" }, tags: { of: "parent" }, timeout: 100_000 });
  await sh(box, "echo saved > note");
  await box.stop();
  await sh(box, "echo live > note");
  const fork = await Sandbox.fork({
    sourceSandbox: box.name,
    name: "child",
    tags: { of: "child" },
  });
  assert.equal(await sh(fork, "echo $A $(cat note)"), "a saved");
  assert.deepEqual([fork.name, fork.tags, fork.timeout], ["child", { of: "child" }, 100_000]);
});

test("a drive has one writer, frozen readers and forks", async () => {
  const drive = await Drive.getOrCreate({ name: "data", maxSize: 2 ** 30, region: "iad1" });
  assert.deepEqual([drive.name, drive.maxSize, drive.region], ["data", 2 ** 30, "iad1"]);
  assert(drive.projectId && drive.updatedAt >= drive.createdAt);
  await assert.rejects(drive.fork({ name: "early" }), refusal(409, "drive_not_initialized"));

  const writer = await Sandbox.create({ mounts: { "/data": drive } });
  assert.deepEqual(writer.mounts, { "/data": { drive: "data", mode: "read-write" } });
  await sh(writer, "echo one > /data/note");
  const held = await Drive.get({ name: "data" });
  assert.deepEqual(
    [held.currentSandboxName, held.currentSessionId],
    [writer.name, writer.currentSession().sessionId],
  );
  await assert.rejects(
    Sandbox.create({ mounts: { "/data": drive } }),
    refusal(409, "drive_attached"),
  );
  await assert.rejects(drive.delete(), refusal(409, "drive_attached"));
  await writer.stop();

  const reader = await Sandbox.create({ mounts: { "/data": drive.snapshot() } });
  const fork = await drive.fork({ name: "data-fork" });
  await sh(writer, "echo two > /data/note");
  assert.equal(await sh(reader, "cat /data/note"), "one");
  await assert.rejects(sh(reader, "touch /data/new"), /Read-only/);
  assert.deepEqual([fork.parentDriveId, fork.rootDriveId], [drive.driveId, drive.driveId]);

  await writer.update({ mounts: { "/fork": fork } });
  await writer.stop();
  assert.equal(await sh(writer, "cat /fork/note"), "one");
  await reader.delete();
  const names = async () =>
    (
      await (
        await Drive.list({ sortBy: "name", sortOrder: "asc", namePrefix: "data", limit: 1 })
      ).toArray()
    ).map(({ name }) => name);
  assert.deepEqual(await names(), ["data", "data-fork"]);
  await drive.delete();
  assert.deepEqual(await names(), ["data-fork"]);
});
