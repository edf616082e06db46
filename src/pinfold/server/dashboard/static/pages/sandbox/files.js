import { bytesOf, post, request, sessionExtras, sessionPath } from "../../lib/api.js";
import { html, useRef, useState } from "../../lib/html.js";
import { useLive } from "../../lib/live.js";
import { scope } from "../../lib/login.js";
import { link } from "../../lib/route.js";
import { tarOf } from "../../lib/tar.js";
import { visible, visibleLines } from "../../lib/text.js";
import { MIB, formatSize, plural } from "../../lib/units.js";
import { Action, notify } from "../../parts/action.js";
import { Empty, Loaded, Text, When } from "../../parts/bits.js";
import { ask } from "../../parts/dialog.js";
import { Table } from "../../parts/table.js";

const MAX_SHOWN = MIB / 4;
const MAX_MOVED = 1024 * MIB;
const TOO_LARGE = `is over ${formatSize(MAX_MOVED)}. Use \`pinfold cp\` for it.`;

const join = (directory, name) => `${directory.replace(/\/$/, "")}/${name}`;
// In an address, a name that is not UTF-8 is spelled as in JSON.
const spelled = (path) => JSON.stringify(path).slice(1, -1);

function unspelled(text) {
  try {
    return JSON.parse(`"${text}"`);
  } catch {
    return text;
  }
}

/** The file calls of one session, as one user. */
function filesOf(session, sudo, signal) {
  const [plain, extra] = [`${sessionPath(session.id)}/fs`, `${sessionExtras(session.id)}/fs`];
  return {
    stat: async (path) => (await post(`${extra}/stat`, { path, sudo }, {}, signal)).entry,
    list: async (path) => (await post(`${extra}/list`, { path, sudo }, {}, signal)).entries,
    read: async (path, limit) => bytesOf(await request("POST", `${plain}/read`, { body: { path, sudo }, signal }), limit),
    write: (cwd, files) => post(`${plain}/write`, tarOf(files), { cwd, sudo }),
    mkdir: (path) => post(`${plain}/mkdir`, { path, sudo }),
    remove: (path) => post(`${extra}/remove`, { path, sudo, recursive: true }),
  };
}

async function open(files, path) {
  const entry = await files.stat(path);
  if (entry.type === "directory") return { entries: await files.list(path) };
  const { blob, cut } = await files.read(path, MAX_SHOWN);
  return { entry, text: await blob.text(), cut };
}

/** As a download of no type, so that the browser never shows it within this origin. */
async function download(files, path, size) {
  const { blob, cut } = size > MAX_MOVED ? { cut: true } : await files.read(path, MAX_MOVED);
  if (cut) throw new Error(`This file ${TOO_LARGE}`);
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: visible(path.split("/").pop()) }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function Files({ sandbox, session, item }) {
  const path = item ? unspelled(item) : session.cwd;
  const [sudo, setSudo] = useState(false);
  const files = filesOf(session, sudo);
  // Each look runs a program in the sandbox and is audited, so none is taken unasked.
  const found = useLive((signal) => open(filesOf(session, sudo, signal), path), [path, sudo], { still: true });
  const { entries, entry } = found.data ?? {};
  const address = (to) => link("sandboxes", sandbox.name, "files", spelled(to));
  const parts = path.split("/").filter(Boolean);
  const here = { files, path, entries, reload: found.reload };
  return html`<div class="toolbar">
      <nav class="crumbs mono" aria-label="Path">
        <a href=${address("/")} aria-label="Top directory">/</a>
        ${parts.map((name, index) => html`${index > 0 && "/"}
          <a href=${address(`/${parts.slice(0, index + 1).join("/")}`)}><${Text} of=${name} /></a>`)}
      </nav>
      <div class="actions">
        ${scope().managesSandbox &&
        html`<label class="check"><input type="checkbox" onChange=${(e) => setSudo(e.target.checked)} />As root</label>`}
        <button onClick=${found.reload}>Refresh</button>
        ${entries && scope().runs && html`<${Additions} ...${here} />`}
        ${entry && html`<${Action} run=${() => download(files, path, entry.size)}>Download<//>`}
      </div>
    </div>
    <${Loaded} from=${found}>
      ${(data) => entries
        ? html`<${Listing} key=${path} name=${sandbox.name} address=${address} ...${here} />`
        : html`<${Content} ...${data} />`}
    <//>`;
}

function Additions({ files, path, entries, reload }) {
  const picker = useRef();
  async function upload(chosen) {
    const large = chosen.find((file) => file.size > MAX_MOVED);
    if (large) throw new Error(`${large.name} ${TOO_LARGE}`);
    notify(`Uploading ${plural(chosen.length, "file")}…`);
    await files.write(path, chosen).finally(reload);
    notify(`Uploaded ${plural(chosen.length, "file")}.`);
  }
  function pick({ target }) {
    const chosen = [...target.files];
    target.value = "";
    const taken = chosen.filter((file) => entries.some(({ name }) => name === file.name));
    if (!taken.length) return upload(chosen).catch((error) => notify(error.message, { failed: true }));
    ask({
      title: `Replace ${taken.length > 1 ? `${taken.length} files` : taken[0].name}?`,
      text: "What is there now is lost.",
      verb: "Replace",
      danger: true,
      run: () => upload(chosen),
    });
  }
  const makeDirectory = () =>
    ask({
      title: "New directory",
      fields: { name: { label: "Name", required: true } },
      verb: "Create",
      run: ({ name = "" }) => files.mkdir(join(path, name)).then(reload),
    });
  return html`<button onClick=${makeDirectory}>New directory</button>
    <button onClick=${() => picker.current.click()}>Upload</button>
    <input type="file" multiple hidden ref=${picker} onChange=${pick} />`;
}

function Listing({ files, path, entries, reload, name, address }) {
  const isDirectory = (entry) => entry.type === "directory";
  const remove = (entry) =>
    ask({
      title: `Delete ${entry.name}?`,
      text: isDirectory(entry) ? "All that is in it goes too. This cannot be undone." : "This cannot be undone.",
      verb: "Delete",
      danger: true,
      run: () => files.remove(join(path, entry.name)).finally(reload),
    });
  const columns = {
    Name: (entry) => html`<a href=${address(join(path, entry.name))}>
        <${Text} mono of=${entry.name} />${isDirectory(entry) && "/"}
      </a>
      ${entry.target && html`<span class="muted"> → <${Text} mono of=${entry.target} /></span>`}`,
    Size: (entry) => entry.type === "file" && formatSize(entry.size),
    Mode: (entry) => html`<code>${entry.mode.toString(8).padStart(3, "0")}</code>`,
    Owner: (entry) => `${entry.uid}:${entry.gid}`,
    Modified: (entry) => html`<${When} at=${entry.modifiedAt} />`,
    Actions: scope().runs && ((entry) =>
      html`<button class="danger" aria-label="Delete ${visible(entry.name)}" onClick=${() => remove(entry)}>Delete</button>`),
  };
  return html`<${Table} label="Files" columns=${columns} rows=${entries.toSorted((a, b) => isDirectory(b) - isDirectory(a))}
    empty=${html`<${Empty} command="pinfold cp FILE ${name}:">This directory is empty.<//>`} />`;
}

function Content({ entry, text, cut }) {
  if (!text) return html`<${Empty}>This file is empty.<//>`;
  if (text.includes("\0")) return html`<${Empty}>This file of ${formatSize(entry.size)} is not text.<//>`;
  return html`${cut && html`<p class="muted">The first ${formatSize(MAX_SHOWN)} of ${formatSize(entry.size)}.</p>`}
    <pre class="content" role="region" aria-label="Content" tabindex="0">${visibleLines(text)}</pre>`;
}
