import { get, post, remove, segment, sessionExtras } from "../../lib/api.js";
import { html } from "../../lib/html.js";
import { useLive } from "../../lib/live.js";
import { scope } from "../../lib/login.js";
import { go } from "../../lib/route.js";
import { visible } from "../../lib/text.js";
import { MIB, formatSize, parseMib, parseNumber, plural } from "../../lib/units.js";
import { Action } from "../../parts/action.js";
import { Badge, Empty, Loaded, Section, Text } from "../../parts/bits.js";
import { ask } from "../../parts/dialog.js";
import { Table } from "../../parts/table.js";

const limitsOf = ({ vcpus, memory, processes }) =>
  [vcpus && plural(vcpus, "vCPU"), memory && formatSize(memory * MIB), processes && `${processes} processes`]
    .filter(Boolean)
    .join(", ");

export function Users({ sandbox, session }) {
  const path = sessionExtras(session.id);
  const read = (signal) => Promise.all(["users", "groups"].map((kind) => get(`${path}/${kind}`, {}, signal)));
  const found = useLive(read, [], { every: 5000 });
  const manages = scope().managesSandbox;

  const add = () =>
    ask({
      title: "Add a user",
      text: "It gets a private home, and no sudo.",
      fields: {
        name: { label: "Name", required: true },
        vcpus: { label: "vCPUs", half: true, placeholder: "No limit", parse: parseNumber },
        memory: { label: "Memory", half: true, placeholder: "No limit", parse: parseMib },
      },
      verb: "Add",
      run: (body) => post(`${path}/users`, body),
    });
  const dismiss = ({ name }) =>
    ask({
      title: `Remove ${name}?`,
      text: "Its programs and its tokens end.",
      fields: { deleteHome: { label: "Delete its home too", check: true } },
      verb: "Remove",
      danger: true,
      run: (query) => remove(`${path}/users/${segment(name)}`, query),
    });
  async function openTerminal({ name: user }) {
    const { terminal } = await post(`${path}/terminals`, { user, env: { TERM: "xterm-256color" } });
    go("sandboxes", sandbox.name, "terminal", terminal.command.id);
  }

  const userColumns = {
    Name: (user) => html`<${Text} of=${user.name} /> ${user.administrator && html`<${Badge}>administrator<//>`}`,
    UID: (user) => String(user.uid),
    Home: (user) => html`<${Text} mono of=${user.home} />`,
    Limits: limitsOf,
    Actions: manages && ((user) => html`
      <${Action} label="Terminal as ${visible(user.name)}" run=${() => openTerminal(user)}>Terminal<//>
      ${!user.administrator &&
      html`<${Action} class="danger" label="Remove ${visible(user.name)}" run=${() => dismiss(user)}>Remove<//>`}`),
  };
  const names = (list) => list.length > 0 && html`<${Text} of=${list.join(", ")} />`;
  const groupColumns = {
    Name: (group) => html`<${Text} of=${group.name} />`,
    Directory: (group) => html`<${Text} mono of=${group.path} />`,
    Members: (group) => names(group.members),
    Readers: (group) => names(group.readers),
  };
  return html`<${Loaded} from=${found}>
    ${([{ users }, { groups }]) => html`
      <${Section} title="Users" actions=${manages && html`<button class="primary" onClick=${add}>Add user</button>`}>
        <${Table} label="Users" columns=${userColumns} rows=${users}
          empty=${html`<${Empty} command="pinfold user add ${sandbox.name} coder">It has no users of its own.<//>`} />
      <//>
      <${Section} title="Groups">
        <${Table} label="Groups" columns=${groupColumns} rows=${groups}
          empty=${html`<${Empty} command="pinfold group add ${sandbox.name} team">
            It has no groups. A group gives its members a directory to share.
          <//>`} />
      <//>`}
  <//>`;
}
