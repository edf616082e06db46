// What version 5 of the client and @vercel/drives added.
import assert from "node:assert/strict";
import { Drive as OwnDrive } from "@vercel/drives";
import { Drive, DriveAPIError, Sandbox } from "@vercel/sandbox";
import { NetworkPolicyParseError, parseNetworkPolicy, withAuthHeaders } from "@vercel/sandbox";
import { refusal, sh, test, used } from "./harness.js";

const refusedByName = (name) => (error) => refusal(400)(error) && error.message.includes(name);

test("stopReason is a word of Vercel's", async () => {
  const box = await Sandbox.create();
  assert.equal(box.currentSession().stopReason, undefined);
  assert.equal((await box.stop()).stopReason, "requested");
  await sh(box, "true");
  await box.snapshot();
  assert.equal(box.currentSession().stopReason, "snapshot");
});

test("credentials and expiryNotificationLeadTime are refused by name", async () => {
  const [name, lead] = ["unserved", { expiryNotificationLeadTime: 60_000 }];
  await assert.rejects(
    Sandbox.create({ name, credentials: { npm: true } }),
    refusedByName("credentials"),
  );
  const refused = refusedByName("expiryNotificationLeadTime");
  await assert.rejects(Sandbox.create({ name, ...lead }), refused);
  const box = await Sandbox.create({ name, credentials: { npm: false } });
  await assert.rejects(box.update(lead), refused);
  await assert.rejects(Sandbox.fork({ sourceSandbox: name, ...lead }), refused);
  assert.equal(box.expiryNotificationLeadTime, undefined);
  await box.delete();
});

test("@vercel/drives works by itself, and deletes by id", async () => {
  assert.equal(OwnDrive, Drive);
  const first = await OwnDrive.getOrCreate({ name: "again" });
  const [listed] = (await OwnDrive.list({ namePrefix: "again" })).drives;
  await listed.delete();
  const second = await OwnDrive.getOrCreate({ name: "again" });
  const missing = await first.delete().catch((error) => error);
  assert(missing instanceof DriveAPIError && refusal(404, "not_found")(missing));

  const lookalike = await OwnDrive.getOrCreate({ name: first.driveId });
  await assert.rejects(first.delete(), refusal(409));
  await Promise.all([second.delete(), lookalike.delete()]);
});

test("getAuthHeaders stands in for a token", async () => {
  const getAuthHeaders = async () => ({ authorization: "DPoP real-token", dpop: "proof" });
  const box = await Sandbox.create({ getAuthHeaders, teamId: "team", projectId: "project" });
  assert.equal(await sh(box, "echo in"), "in");
  const call = withAuthHeaders(fetch, getAuthHeaders);
  assert.equal((await call(`https://api.vercel.com/v2/sandboxes/${box.name}`)).status, 200);
  used.add("withAuthHeaders");
  await box.delete();
});

test("a policy from parseNetworkPolicy is taken", async () => {
  assert.throws(() => parseNetworkPolicy({ alow: [] }), NetworkPolicyParseError);
  const box = await Sandbox.create({ networkPolicy: parseNetworkPolicy({ allow: ["a.test"] }) });
  assert.deepEqual(box.networkPolicy, { allow: ["a.test"] });
  used.add("parseNetworkPolicy");
  await box.delete();
});
