import { SANDBOXES, drivePath, request } from "../lib/api.js";
import { html, useState } from "../lib/html.js";
import { scope } from "../lib/login.js";
import { go } from "../lib/route.js";
import { parseSize } from "../lib/units.js";
import { DriveLink, Empty, Heading, Loaded, SandboxLink, Use, When } from "../parts/bits.js";
import { ask } from "../parts/dialog.js";
import { Filter, Table, usePaged } from "../parts/table.js";

/** What the list and a drive's own page both say of it. */
export const DRIVE_FACTS = {
  Use: (drive) => html`<${Use} used=${drive.liveSizeBytes ?? drive.sizeBytes} limit=${drive.maxSizeBytes} />`,
  Holder: ({ currentSandboxName: name }) =>
    name ? html`<${SandboxLink} name=${name} />` : html`<span class="muted">none</span>`,
  Readers: (drive) => String(drive.readers),
  Version: (drive) => drive.version || html`<span class="muted">none yet</span>`,
  "Last used": (drive) => html`<${When} at=${drive.lastUsedAt} />`,
};

const create = () =>
  ask({
    title: "New drive",
    fields: {
      name: { label: "Name", required: true },
      maxSizeBytes: { label: "Size limit", placeholder: "Server's default", hint: "As in 10G", parse: parseSize },
    },
    verb: "Create",
    async run({ name = "", ...body }) {
      const { status } = await request("POST", drivePath(name), { body });
      if (status !== 201) throw new Error(`There already is a drive named ${name}.`);
      go("drives", name);
    },
  });

export function Drives() {
  const [namePrefix, filter] = useState();
  const page = usePaged(`${SANDBOXES}/drives`, { namePrefix }, { every: 5000 });
  const columns = { Name: (drive) => html`<${DriveLink} name=${drive.name} />`, ...DRIVE_FACTS };
  const empty = namePrefix
    ? html`<${Empty}>No drive's name starts with that.<//>`
    : html`<${Empty} command="pinfold drive create cache">There are no drives yet. A drive outlives the sandboxes that mount it.<//>`;
  return html`<${Heading} title="Drives">
      <${Filter} label="Name starts with" onChange=${filter} />
      ${scope().managesProject && html`<button class="primary" onClick=${create}>New drive</button>`}
    <//>
    <${Loaded} from=${page}>
      ${({ drives }) => html`<${Table} label="Drives" columns=${columns} rows=${drives} keyOf=${(drive) => drive.id} empty=${empty} />`}
    <//>
    ${page.pager}`;
}
