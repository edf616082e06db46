// What can be done to a sandbox as a whole.

import { get, post, remove, sandboxPath, sessionPath } from "../../lib/api.js";
import { html } from "../../lib/html.js";
import { scope } from "../../lib/login.js";
import { go } from "../../lib/route.js";
import { parseDuration } from "../../lib/units.js";
import { forceField, requireForced } from "../../lib/work.js";
import { Action, notify } from "../../parts/action.js";
import { ask } from "../../parts/dialog.js";

const session = (sandbox) => sessionPath(sandbox.currentSessionId);

const resume = (sandbox) => get(sandboxPath(sandbox.name), { resume: true });

const extend = (sandbox) =>
  ask({
    title: `Extend ${sandbox.name}`,
    fields: { duration: { label: "Time to add", value: "30m", required: true, parse: parseDuration } },
    verb: "Extend",
    run: (body) => post(`${session(sandbox)}/extend-timeout`, body),
  });

const stop = (sandbox) =>
  ask({
    title: `Stop ${sandbox.name}?`,
    text: sandbox.persistent
      ? "Its programs end. Its files are saved, and it can be resumed."
      : "Its programs end. It is not persistent, so changes to its own files are lost.",
    verb: "Stop",
    danger: !sandbox.persistent,
    run: () => post(`${session(sandbox)}/stop`),
  });

async function snapshot(sandbox) {
  const taken = await post(`${session(sandbox)}/snapshot`, { stop: false });
  notify(`Saved as ${taken.snapshot.id}.`);
}

const fork = (sandbox) =>
  ask({
    title: `Fork ${sandbox.name}`,
    text: "The new sandbox starts with a copy of its files as they are now, and without its drives.",
    fields: { name: { label: "Name", placeholder: "Made up if blank" } },
    verb: "Fork",
    async run({ name }) {
      const live = sandbox.status === "running";
      go("sandboxes", (await post(`${sandboxPath(sandbox.name)}/fork`, { name, live })).sandbox.name);
    },
  });

const destroy = (sandbox) =>
  ask({
    title: `Delete the sandbox ${sandbox.name}?`,
    text: "Whatever is in no snapshot or drive is lost. This cannot be undone.",
    fields: { deleteOrphanSnapshots: { label: "Delete its snapshots too", check: true }, force: forceField(sandbox) },
    verb: "Delete",
    danger: true,
    async run({ force, ...query }) {
      requireForced(sandbox, force);
      await remove(sandboxPath(sandbox.name), { ...query, deleteAutomaticSnapshots: false });
      go("sandboxes");
    },
  });

export function SandboxActions({ sandbox, onItsPage }) {
  const may = scope();
  const running = sandbox.status === "running";
  const exists = sandbox.status !== "pending";
  const offered = [
    ["Resume", resume, exists && !running && may.runs],
    ["Extend", extend, running && may.managesSandbox],
    ["Stop", stop, running && may.managesSandbox],
    ["Snapshot", snapshot, running && onItsPage && may.managesProject],
    ["Fork", fork, exists && may.managesProject],
    ["Delete", destroy, may.managesProject],
  ];
  return offered.map(
    ([verb, act, applies]) =>
      applies &&
      html`<${Action} key=${verb} label="${verb} ${sandbox.name}" class=${act === destroy ? "danger" : ""}
        run=${() => act(sandbox)}>${verb}<//>`,
  );
}
