import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { buffer } from "node:stream/consumers";
import { Sandbox } from "@vercel/sandbox";
import { once, refusal, sh, test } from "./harness.js";

const shared = once(() => Sandbox.create());

test("files go in and come out unchanged", async () => {
  const box = await shared();
  const [path, content] = [`a b/${"é".repeat(120)}`, randomBytes(3_000_000)];
  await box.writeFiles([
    { path, content },
    { path: "/tmp/tool", content: Buffer.from("#!/bin/sh\necho ran"), mode: 0o755 },
  ]);
  assert(content.equals(await box.readFileToBuffer({ path })));
  assert(content.equals(await buffer(await box.readFile({ path, cwd: "/vercel" }))));
  const saved = await box.downloadFile({ path }, { path: "new/copy" }, { mkdirRecursive: true });
  assert(content.equals(readFileSync(saved)));
  assert.equal(await sh(box, "/tmp/tool; stat -c %U /tmp/tool"), "ran\nubuntu");
  await box.mkDir("made/deep");
  assert(await box.fs.exists("made/deep"));
});

test("a missing file is null, and a forbidden one an error", async () => {
  const box = await shared();
  assert.equal(await box.readFile({ path: "missing" }), null);
  assert.equal(await box.downloadFile({ path: "missing" }, { path: "never" }), null);
  await assert.rejects(box.readFile({ path: "/etc/shadow" }), refusal(400, "file_error"));
  await assert.rejects(box.writeFiles([{ path: "/top", content: Buffer.from("") }]), refusal(400));
});

test("fs reads and changes files", async () => {
  const { fs } = await shared();
  const top = await fs.mkdtemp("/tmp/fs-");
  await fs.writeFile(`${top}/a`, "one");
  await fs.appendFile(`${top}/a`, " two");
  await fs.copyFile(`${top}/a`, `${top}/b`);
  await fs.rename(`${top}/b`, `${top}/c`);
  await fs.truncate(`${top}/a`, 5);
  assert.deepEqual(
    [await fs.readFile(`${top}/a`, "utf8"), await fs.readFile(`${top}/c`, "utf8")],
    ["one t", "one two"],
  );
  await fs.chmod(`${top}/a`, 0o600);
  await fs.chown(`${top}/a`, 1000, 1000);
  await fs.symlink("a", `${top}/link`);
  const { size, mode, uid } = await fs.stat(`${top}/link`);
  assert.deepEqual([size, mode, uid], [5, 0o100600, 1000]);
  assert((await fs.lstat(`${top}/link`)).isSymbolicLink());
  assert.deepEqual(
    [await fs.readlink(`${top}/link`), await fs.realpath(`${top}/link`)],
    ["a", `${top}/a`],
  );
  await fs.unlink(`${top}/c`);
  await fs.access(`${top}/a`);
  assert.deepEqual(await fs.readdir(top), ["a", "link"]);
});

test("fs handles directories, and gives Node's error codes", async () => {
  const { fs } = await shared();
  await fs.mkdir("tree/inner", { recursive: true });
  await fs.mkdir("tree/inner/leaf");
  const [entry] = await fs.readdir("tree", { withFileTypes: true });
  assert(entry.name === "inner" && entry.isDirectory());
  await assert.rejects(fs.rmdir("tree"), { code: "ENOTEMPTY" });
  await assert.rejects(fs.symlink("x", "/etc/passwd"), { code: "EEXIST" });
  await fs.rmdir("tree/inner/leaf");
  await fs.rm("tree", { recursive: true });
  for (const call of ["readFile", "readdir", "stat", "unlink", "access"]) {
    await assert.rejects(fs[call]("tree"), { code: "ENOENT" }, call);
  }
});
