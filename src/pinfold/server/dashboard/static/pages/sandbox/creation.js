// The form for a new sandbox.

import { EXTRAS, get, post } from "../../lib/api.js";
import { go } from "../../lib/route.js";
import { parseDuration, parseList, parseMib, parseNumber } from "../../lib/units.js";
import { ask } from "../../parts/dialog.js";
import { parseAllowed } from "./policy.js";

const DEFAULT = "Server's default";

function parseMounts(text) {
  const mounts = parseList(text).map((each) => {
    const [, drive, path, readOnly] = each.match(/^([^:]+):(\/[^:]*)(:ro)?$/) ?? [];
    if (!drive) throw new Error("write each like cache:/cache, or cache:/cache:ro to read only.");
    return [path, { drive, mode: readOnly ? "snapshot" : "read-write" }];
  });
  return Object.fromEntries(mounts);
}

/** With `snapshotId`, it starts from those files, which fix its image and engine. */
export async function askToCreate(snapshotId) {
  const [{ images }, { engines }] = await Promise.all([get(`${EXTRAS}/images`), get(`${EXTRAS}/engines`)]);
  const menu = (things, isFirst) =>
    things.toSorted((a, b) => isFirst(b) - isFirst(a)).map(({ name }) => [name, name]);
  ask({
    title: snapshotId ? "New sandbox from a snapshot" : "New sandbox",
    fields: {
      name: { label: "Name", placeholder: "Made up if blank" },
      image: !snapshotId && { label: "Image", half: true, choices: menu(images, (each) => each.default) },
      engine: !snapshotId && { label: "Engine", half: true, choices: menu(engines, (each) => each.default) },
      vcpus: { label: "vCPUs", half: true, placeholder: DEFAULT, parse: parseNumber },
      memory: { label: "Memory", half: true, placeholder: "2G for each vCPU", parse: parseMib },
      timeout: { label: "Timeout", half: true, placeholder: DEFAULT, parse: parseDuration },
      ports: { label: "Ports to preview", half: true, parse: (text) => parseList(text).map(parseNumber) },
      mode: {
        label: "Network",
        half: true,
        choices: [
          ["", snapshotId ? "As its source had" : DEFAULT],
          ["allow-all", "The whole internet"],
          ["deny-all", "Nothing"],
        ],
      },
      allowed: { label: "Or allow only", half: true, hint: "As in pypi, example.com", parse: parseList },
      mounts: { label: "Drives", hint: "As in cache:/cache, models:/models:ro", parse: parseMounts },
      persistent: { label: "Save its files when it stops", check: true, value: true },
    },
    verb: "Create",
    async run({ vcpus, memory, mode, allowed, ...body }) {
      if (allowed && mode === "allow-all") throw new Error("Network: choose the whole internet or a list, not both.");
      const { sandbox } = await post("/v3/sandboxes", {
        ...body,
        resources: { vcpus, memory },
        networkPolicy: allowed ? await parseAllowed(allowed) : mode && { mode },
        source: snapshotId && { type: "snapshot", snapshotId, inheritNetworkPolicy: true },
      });
      go("sandboxes", sandbox.name);
    },
  });
}
