// Vercel's CLI, run many times in this one process through the entry that its package exports.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { stripVTControlCharacters } from "node:util";
import { Sandbox } from "@vercel/sandbox";
import { createApp } from "sandbox";
import { runCases, test, used } from "./harness.js";

class Exit extends Error {}

/** Splits `line` at spaces. Returns both streams as one text. */
async function sandbox(line, { exits = 0, rest = [] } = {}) {
  const argv = [...line.split(" "), ...rest];
  const { stdout, stderr, exit } = process;
  let output = "";
  stdout.write = stderr.write = (data, ...more) => ((output += data), more.at(-1)?.call?.(), true);
  process.exit = (code) => {
    process.exitCode = code;
    throw new Exit();
  };
  try {
    await createApp({ appName: "sandbox" }).run(argv);
  } catch (error) {
    if (!(error instanceof Exit)) [output, process.exitCode] = [output + error.message, 1];
  } finally {
    delete stdout.write;
    delete stderr.write;
    process.exit = exit;
  }
  const code = process.exitCode ?? 0;
  process.exitCode = 0;
  if (!argv.includes("--help")) {
    assert.equal(code, exits, `sandbox ${line}: ${output}`);
    used.add(argv[0]).add(`${argv[0]} ${argv[1]}`);
  }
  return stripVTControlCharacters(output);
}

async function commands(...path) {
  const help = await sandbox([...path, "--help"].join(" "));
  const listed = help.includes("<subcommand>") ? [...help.matchAll(/^- (\S+) - /gm)] : [];
  const found = [];
  for (const [, name] of listed) found.push(...(await commands(...path, name)));
  return listed.length ? found : [path.join(" ")];
}

const sh = (name, script, exits) => sandbox(`exec ${name} -- sh -c`, { rest: [script], exits });
const get = (name) => Sandbox.get({ name, resume: false });

test("create, list, stop and remove", async () => {
  const options = "--vcpus 1 --timeout 10m -p 3000 -e A=a --tag k=v --network-policy deny-all";
  const summary = await sandbox(`create --name first ${options} --region sfo1`);
  assert(summary.includes(`3000 -> ${(await get("first")).routes[0].url}`), summary);
  assert.match(await sandbox("list --tag k=v"), /first +running/);
  assert.match(await sandbox("stop first"), /first/);
  assert.doesNotMatch(await sandbox("list"), /first/);
  assert.match(await sandbox("list --all --name-prefix fir --sort-by name"), /first +stopped/);
  assert.match(await sandbox("sessions list first --all"), /stopped/);
  await sandbox("remove first --delete-orphan-snapshots");
  assert.doesNotMatch(await sandbox("list --all"), /first/);
});

test("exec passes on output, options and status", async () => {
  await sandbox("create --name worker --silent");
  assert.match(await sh("worker", "echo é$((6 * 7)); exit 7", 7), /^é42$/m);
  const probe = { rest: ["echo $USER $PWD $A"] };
  assert.match(
    await sandbox("exec --sudo -w /tmp -e A=a worker -- sh -c", probe),
    /^root \/tmp a$/m,
  );
  await sandbox("exec --timeout 1s worker -- sleep 600", { exits: 137 });
  assert.match(await sh("nobody", "true", 1), /nobody/);
});

test("run creates or reuses, and then stops or removes", async () => {
  await sandbox("run --name job --stop -- touch marker");
  assert.match(await sandbox("run --name job --rm -- ls"), /^marker$/m);
  assert.match(await sandbox("run --rm --runtime python3.13 -- python -V"), /Python 3\.13/);
  assert.doesNotMatch(await sandbox("list --all"), /job/);
});

test("copy goes both ways", async () => {
  const content = Buffer.from([0, 1, 255]);
  writeFileSync("up", content);
  await sandbox("create --name copies");
  await sandbox("copy up copies:/tmp/file");
  await sandbox("copy copies:/tmp/file down");
  assert.deepEqual(readFileSync("down"), content);
});

test("snapshot, snapshots and fork", async () => {
  await sandbox("run --name origin -- touch one");
  const take = async () =>
    (await sandbox("snapshot origin --stop --expiration 2d")).match(/snap_\w+/)[0];
  const first = await take();
  await sh("origin", "touch two");
  const second = await take();
  assert.match(await sandbox("snapshots list --name origin"), new RegExp(`${second}[^]*${first}`));
  assert.match(await sandbox(`snapshots get ${first}`), /created/);
  assert.match(await sandbox("snapshots tree origin"), new RegExp(first));

  await sandbox("fork origin --name twin");
  assert.match(await sh("twin", "ls"), /^one\ntwo$/m);
  assert.match(await sandbox(`run --rm --snapshot ${first} -- ls`), /^one\n$/m);
  await sandbox(`config current-snapshot origin ${first}`);
  assert.doesNotMatch(await sh("origin", "ls"), /two/);
  await sandbox(`snapshots delete ${second}`);
  assert.match(await sandbox(`snapshots get ${second}`), /deleted/);
});

test("drives", async () => {
  assert.match(await sandbox("drives get-or-create cache --max-size 1073741824"), /cache/);
  await sandbox("run --rm --mount cache:/cache -- touch /cache/kept");
  await sandbox("create --name mounter");
  await sandbox("config mounts mounter --mount cache:/seen:snapshot");
  await sandbox("stop mounter");
  assert.match(await sandbox("run --name mounter --rm -- ls /seen"), /^kept$/m);
  assert.match(await sandbox("drives list"), /cache/);
  await sandbox("drives delete cache");
  assert.doesNotMatch(await sandbox("drives list"), /cache/);
});

test("config changes each setting", async () => {
  await sandbox("create --name tuned");
  const day = 86_400_000;
  const kept = { count: 3, expiration: 2 * day, deleteEvicted: false };
  await sandbox("config keep-last-snapshots tuned 3");
  await sandbox("config keep-last-snapshots-for tuned 2d");
  for (const [command, value, property, expected] of [
    ["delete-evicted-snapshots", "false", "keepLastSnapshots", kept],
    ["vcpus", "1", "vcpus", 1],
    ["timeout", "20m", "timeout", 1_200_000],
    ["persistent", "false", "persistent", false],
    ["region", "sfo1", "region", "sfo1"],
    ["failover-regions", "cle1,iad1", "failoverRegions", ["cle1", "iad1"]],
    ["snapshot-expiration", "3d", "snapshotExpiration", 3 * day],
    ["tags", "--tag a=b", "tags", { a: "b" }],
    ["network-policy", "--allowed-domain a.test", "networkPolicy", { allow: ["a.test"] }],
  ]) {
    await sandbox(`config ${command} tuned ${value}`);
    assert.deepEqual((await get("tuned"))[property], expected, command);
  }
  assert.match(await sandbox("config network-id tuned any", { exits: 1 }), /Secure Compute/);
  await sandbox("config ports tuned -p 8080");
  assert.match(await sandbox("config list tuned"), /8080/);
});

test("telemetry stays off", async () => {
  for (const command of ["enable", "status", "disable"]) {
    assert.match(await sandbox(`telemetry ${command}`), /status: Disabled/);
  }
});

test("logout has nothing to do", async () => {
  assert.match(await sandbox("logout"), /No active session/);
});

await runCases(await commands());
