import { get, post, remove, sandboxExtras, segment } from "../../lib/api.js";
import { html } from "../../lib/html.js";
import { useLive } from "../../lib/live.js";
import { scope } from "../../lib/login.js";
import { link } from "../../lib/route.js";
import { quote } from "../../lib/text.js";
import { Action } from "../../parts/action.js";
import { Section, Status, Text, When } from "../../parts/bits.js";
import { ask } from "../../parts/dialog.js";
import { Table } from "../../parts/table.js";

const MAX_CHARACTERS = 80;

function lineOf({ command, args }) {
  const line = [command, ...args].map(quote).join(" ");
  return line.length > MAX_CHARACTERS ? `${line.slice(0, MAX_CHARACTERS)}…` : line;
}

/** A sandbox without services shows nothing here. */
export function Services({ sandbox }) {
  const path = `${sandboxExtras(sandbox.name)}/services`;
  const services = useLive(() => get(path), [], { every: 2000 }).data?.services;
  if (!services?.length) return null;

  const restart = ({ name }) => post(`${path}/${segment(name)}/restart`, { wait: false });
  const dismiss = ({ name }) =>
    ask({
      title: `Remove ${name}?`,
      text: "It is stopped, and its log is deleted.",
      verb: "Remove",
      danger: true,
      run: () => remove(`${path}/${segment(name)}`),
    });
  const columns = {
    Name: ({ name, commandId }) =>
      commandId ? html`<a href=${link("sandboxes", sandbox.name, "commands", commandId)}>${name}</a>` : name,
    State: ({ status }) => html`<${Status} of=${status} />`,
    Port: ({ port }) => port && String(port),
    Command: (each) => html`<${Text} mono of=${lineOf(each)} />`,
    Started: ({ startedAt }) => startedAt && html`<${When} at=${startedAt} />`,
    "Last failure": ({ failure }) => failure && html`<${Text} of=${failure.message} />`,
    Actions: scope().runs && ((each) => html`
      ${sandbox.status === "running" &&
      html`<${Action} label="Restart ${each.name}" run=${() => restart(each)}>Restart<//>`}
      <${Action} class="danger" label="Remove ${each.name}" run=${() => dismiss(each)}>Remove<//>`),
  };
  return html`<${Section} title="Services">
    <${Table} label="Services" columns=${columns} rows=${services} keyOf=${(each) => each.name} />
  <//>`;
}
