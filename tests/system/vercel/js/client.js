// Every case of the JS client, with a record of which public members they reached.
import * as client from "@vercel/sandbox";
import "./sandboxes.js";
import "./commands.js";
import "./files.js";
import "./storage.js";
import { runCases, used } from "./harness.js";

if (client.DriveAPIError) await import("./later.js");

// Private in the client's type declarations, or tagged @internal there.
const INTERNAL = new Set(
  `constructor ensureClient resume doResume withResume resolveDefaultUser _sessionSnapshot client
  getCachedOutput resolveStdinOffset enqueueStdin buildUserCommand resolvePath catAsUser
  primaryGroup resolvePrimaryGroup chownOrThrow chmodOrThrow ancestorDirsUnderHome
  listPage`.split(/\s+/),
);

const surface = [];
for (const [className, type] of Object.entries(client)) {
  if (!String(type).startsWith("class")) {
    // An export cannot be replaced, so the cases record these themselves.
    if (typeof type === "function") surface.push(className);
    continue;
  }
  for (const [owner, mark] of [
    [type, "."],
    [type.prototype, "#"],
  ]) {
    for (const [name, member] of Object.entries(Object.getOwnPropertyDescriptors(owner))) {
      const slot = member.get ? "get" : "value";
      if (INTERNAL.has(name) || typeof member[slot] !== "function") continue;
      const label = className + mark + name;
      surface.push(label);
      const recorded = new Proxy(member[slot], {
        apply: (...call) => (used.add(label), Reflect.apply(...call)),
      });
      // The redirect knows `domain` by its source, which a proxy would hide.
      if (name === "domain")
        recorded.toString = () => Function.prototype.toString.call(member.value);
      Object.defineProperty(owner, name, { ...member, [slot]: recorded });
    }
  }
}
await runCases(surface);
