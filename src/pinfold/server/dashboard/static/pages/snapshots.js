import { SANDBOXES, get, remove, sandboxPath, segment } from "../lib/api.js";
import { html } from "../lib/html.js";
import { scope } from "../lib/login.js";
import { formatSize } from "../lib/units.js";
import { forceField, requireForced } from "../lib/work.js";
import { Action } from "../parts/action.js";
import { Badge, Empty, Heading, Loaded, SandboxLink, When } from "../parts/bits.js";
import { ask } from "../parts/dialog.js";
import { Table, usePaged } from "../parts/table.js";
import { askToCreate } from "./sandbox/creation.js";

const SNAPSHOTS = `${SANDBOXES}/snapshots`;

/** The stopped sandbox that the snapshot was taken of, if that would resume from it. */
async function restingOn({ id, sourceSandboxName: name }) {
  try {
    const sandbox = name && (await get(sandboxPath(name), { resume: false })).sandbox;
    return sandbox?.currentSnapshotId === id && sandbox.status !== "running" ? sandbox : undefined;
  } catch (error) {
    if (error.status !== 404) throw error;
  }
}

async function destroy(snapshot) {
  const { id } = snapshot;
  const sandbox = await restingOn(snapshot);
  ask({
    title: `Delete ${id}?`,
    text: "A stopped sandbox whose files these are can then not be resumed. This cannot be undone.",
    fields: { force: forceField(sandbox) },
    verb: "Delete",
    danger: true,
    async run({ force }) {
      requireForced(sandbox, force);
      await remove(`${SNAPSHOTS}/${segment(id)}`);
    },
  });
}

export function Snapshots() {
  const page = usePaged(SNAPSHOTS);
  const ifKept = (cell) => (snapshot) => snapshot.status !== "deleted" && cell(snapshot);
  const columns = {
    Snapshot: ({ id }) => html`<code>${id}</code>`,
    Of: ({ sourceSandboxName: name }) => name && html`<${SandboxLink} name=${name} />`,
    Kind: ({ status, creationMethod }) =>
      status === "deleted" ? html`<${Badge}>deleted<//>` : creationMethod,
    Size: ifKept(({ sizeBytes }) => formatSize(sizeBytes)),
    Taken: ({ createdAt }) => html`<${When} at=${createdAt} />`,
    Expires: ifKept(({ expiresAt }) => (expiresAt ? html`<${When} at=${expiresAt} />` : "never")),
    Actions: scope().managesProject && ifKept((snapshot) => html`
      <${Action} label="New sandbox from ${snapshot.id}" run=${() => askToCreate(snapshot.id)}>New sandbox<//>
      <${Action} class="danger" label="Delete ${snapshot.id}" run=${() => destroy(snapshot)}>Delete<//>`),
  };
  const empty = html`<${Empty} command="pinfold snapshot create dev">
    There are no snapshots yet. A sandbox leaves one when it stops.
  <//>`;
  return html`<${Heading} title="Snapshots" />
    <${Loaded} from=${page}>
      ${({ snapshots }) => html`<${Table} label="Snapshots" columns=${columns} rows=${snapshots} keyOf=${({ id }) => id} empty=${empty} />`}
    <//>
    ${page.pager}`;
}
