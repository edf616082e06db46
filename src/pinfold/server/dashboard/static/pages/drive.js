import { driveExtras, drivePath, get, patch, post, remove } from "../lib/api.js";
import { html, useLayoutEffect, useRef } from "../lib/html.js";
import { useLive } from "../lib/live.js";
import { scope } from "../lib/login.js";
import { go, link } from "../lib/route.js";
import { formatSize, parseSize } from "../lib/units.js";
import { Badge, Empty, Facts, Heading, Loaded, Section, Text, When } from "../parts/bits.js";
import { ask } from "../parts/dialog.js";
import { Table, usePaged } from "../parts/table.js";
import { DRIVE_FACTS } from "./drives.js";

const ORIGINS = {
  session: "Written by",
  restore: "Restored from version",
  fork: "Forked from",
  import: "Imported",
  upload: "Uploaded",
};
const TONES = { added: "good", changed: "warn", removed: "bad" };

const resize = (drive) =>
  ask({
    title: `Resize ${drive.name}`,
    fields: {
      maxSizeBytes: { label: "Size limit", value: formatSize(drive.maxSizeBytes), required: true, parse: parseSize },
    },
    verb: "Resize",
    run: (body) => patch(driveExtras(drive.name), body),
  });

const destroy = (drive) =>
  ask({
    title: `Delete the drive ${drive.name}?`,
    text: "All of its versions are lost. This cannot be undone.",
    fields: { name: { label: "Type its name to confirm", required: true } },
    verb: "Delete",
    danger: true,
    async run({ name }) {
      if (name !== drive.name) throw new Error(`That is not its name, which is ${drive.name}.`);
      await remove(drivePath(drive.name));
      go("drives");
    },
  });

const restore = (drive, version) =>
  ask({
    title: `Restore version ${version} of ${drive.name}?`,
    text: `Its files become a new, latest version. The drive keeps its newest ${drive.keepVersions} versions.`,
    verb: "Restore",
    run: () => post(`${driveExtras(drive.name)}/restore`, { version }),
  });

const fork = (drive, version) =>
  ask({
    title: `Fork version ${version} of ${drive.name}`,
    fields: { name: { label: "The new drive's name", required: true } },
    verb: "Fork",
    run: async ({ name }) => go("drives", (await post(`${drivePath(drive.name)}/fork`, { name, version })).drive.name),
  });

export function Drive({ name, rest: [version] }) {
  const found = useLive(() => get(drivePath(name)), [name], { every: 5000 });
  const drive = found.data?.drive;
  const facts = () => Object.fromEntries(Object.entries(DRIVE_FACTS).map(([label, read]) => [label, read(drive)]));
  return html`<${Heading} title=${name} parent="Drives">
      ${drive && scope().managesProject &&
      html`<button onClick=${() => resize(drive)}>Resize</button>
        <button class="danger" onClick=${() => destroy(drive)}>Delete</button>`}
    <//>
    <${Loaded} from=${found}>
      ${() => html`<${Facts} of=${facts()} />
        <${Versions} drive=${drive} chosen=${version} />
        ${version && html`<${Changes} key=${version} drive=${drive} version=${version} />`}`}
    <//>`;
}

function Versions({ drive, chosen }) {
  const page = usePaged(`${driveExtras(drive.name)}/versions`, { limit: 20 });
  const button = (verb, act, version) =>
    html`<button aria-label="${verb} version ${version}" onClick=${() => act(drive, version)}>${verb}</button>`;
  const columns = {
    Version: ({ version }) => html`<a href=${link("drives", drive.name, version)}>Version ${version}</a>${" "}
      ${version === drive.version && html`<${Badge} tone="good">latest<//>`}`,
    Origin: ({ origin, source }) => html`${ORIGINS[origin]} <${Text} of=${source} />`,
    Size: ({ sizeBytes }) => formatSize(sizeBytes),
    Made: ({ createdAt }) => html`<${When} at=${createdAt} />`,
    Actions: scope().managesProject && (({ version }) =>
      html`${version !== drive.version && button("Restore", restore, version)}${button("Fork", fork, version)}`),
  };
  const empty = html`<${Empty} command="pinfold run --mount ${drive.name}:/data -- touch /data/hello">
    It has no versions yet. It gets one each time that a sandbox that wrote to it stops.
  <//>`;
  return html`<${Section} title="Versions">
    <${Loaded} from=${page}>
      ${({ versions }) => html`<${Table} label="Versions" columns=${columns} rows=${versions} empty=${empty}
        keyOf=${(each) => each.version} current=${(each) => String(each.version) === chosen} />`}
    <//>
    ${page.pager}
  <//>`;
}

function Changes({ drive, version }) {
  const compare = (base) => get(`${driveExtras(drive.name)}/diff`, { version, base });
  // The version before the oldest that is kept is gone, so that one is compared with nothing.
  const found = useLive(() => compare().catch((error) => (error.status === 404 ? compare(0) : Promise.reject(error))), [], { still: true });
  const element = useRef();
  useLayoutEffect(() => element.current.scrollIntoView({ block: "nearest" }), [found.data]);
  const columns = {
    Path: ({ path }) => html`<${Text} mono of=${path} />`,
    Change: ({ kind }) => html`<${Badge} tone=${TONES[kind]}>${kind}<//>`,
  };
  const since = found.data && `, from ${found.data.base ? `version ${found.data.base}` : "an empty drive"}`;
  return html`<div ref=${element}>
    <${Section} title=${html`Changes in version <${Text} of=${version} />${since}`}>
      <${Loaded} from=${found}>
        ${({ changes, truncated }) => html`
          <${Table} label="Changes" columns=${columns} rows=${changes} empty=${html`<${Empty}>No file differs.<//>`} />
          ${truncated && html`<p class="muted">There are more than these. <code>pinfold drive diff</code> can list them.</p>`}`}
      <//>
    <//>
  </div>`;
}
