import { EXTRAS, post, remove, segment } from "../lib/api.js";
import { html, useState } from "../lib/html.js";
import { scope } from "../lib/login.js";
import { visible } from "../lib/text.js";
import { parseDuration } from "../lib/units.js";
import { Action, notify } from "../parts/action.js";
import { Badge, Empty, Heading, Loaded, Text, When } from "../parts/bits.js";
import { ask } from "../parts/dialog.js";
import { Table, usePaged } from "../parts/table.js";

const TOKENS = `${EXTRAS}/tokens`;

function reachOf({ operator, sandbox, user }) {
  if (user) return `User ${user} of ${sandbox}`;
  return operator ? "Operator" : sandbox ? `Sandbox ${sandbox}` : "Project";
}

const create = (show) =>
  ask({
    title: "New token",
    fields: {
      name: { label: "Label", half: true },
      expiration: { label: "Expires after", half: true, placeholder: "30d", parse: parseDuration },
      project: scope().operator && { label: "Project", placeholder: scope().project, hint: "A new name makes a new project." },
      sandbox: scope().seesProject && { label: "Only this sandbox", half: true },
      user: { label: "Only this user of it", half: true },
      readOnly: { label: "Read-only", check: true },
    },
    verb: "Create",
    run: async (body) => show((await post(TOKENS, body)).secret),
  });

const revoke = (token) =>
  ask({
    title: `Revoke ${token.name ?? token.id}?`,
    text: `Every token that came from it ends too${token.id === scope().createdBy ? ", and so does this login" : ""}.`,
    verb: "Revoke",
    danger: true,
    run: () => remove(`${TOKENS}/${segment(token.id)}`),
  });

function Secret({ secret, hide }) {
  const copy = () => navigator.clipboard.writeText(secret).then(() => notify("Copied."));
  return html`<div class="secret" role="status">
    <p>Copy the new token now. The server cannot show it again.</p>
    <div class="toolbar">
      <code>${secret}</code>
      <div class="actions">
        ${navigator.clipboard && html`<${Action} run=${copy}>Copy<//>`}<button onClick=${hide}>Done</button>
      </div>
    </div>
  </div>`;
}

export function Tokens() {
  const page = usePaged(TOKENS);
  const [secret, show] = useState();
  const may = scope();
  const columns = {
    Label: (token) => html`<${Text} of=${token.name ?? "(none)"} /> ${token.id === may.id && html`<${Badge} tone="good">this browser<//>`}`,
    Id: (token) => html`<code>${token.id}</code>`,
    Project: may.operator && ((token) => token.project),
    Reaches: (token) => html`${reachOf(token)} ${token.readOnly && html`<${Badge}>read-only<//>`}`,
    Made: (token) => html`<${When} at=${token.createdAt} />`,
    Expires: (token) => html`<${When} at=${token.expiresAt} />`,
    Actions: may.managesSandbox && ((token) =>
      html`<button class="danger" aria-label="Revoke ${visible(token.name ?? token.id)}" onClick=${() => revoke(token)}>Revoke</button>`),
  };
  const empty = html`<${Empty} command="pinfold token create ci --expires 90d">There are no tokens here.<//>`;
  return html`<${Heading} title="Tokens">
      ${may.managesSandbox && html`<button class="primary" onClick=${() => create(show)}>New token</button>`}
    <//>
    ${secret && html`<${Secret} secret=${secret} hide=${() => show(undefined)} />`}
    <${Loaded} from=${page}>
      ${({ tokens }) => html`<${Table} label="Tokens" columns=${columns} rows=${tokens} keyOf=${({ id }) => id} empty=${empty} />`}
    <//>
    ${page.pager}`;
}
