import { EXTRAS } from "../lib/api.js";
import { html, useState } from "../lib/html.js";
import { scope } from "../lib/login.js";
import { Badge, Empty, Heading, Loaded, Text, When } from "../parts/bits.js";
import { Filter, Table, usePaged } from "../parts/table.js";

function Result({ status }) {
  if (status < 400) return html`<${Badge} tone="good">ok<//>`;
  const refused = status === 401 || status === 403;
  return html`<${Badge} tone=${refused ? "bad" : "warn"}>${refused ? "refused" : "failed"} ${status}<//>`;
}

const Actor = ({ actor }) =>
  actor?.subject
    ? html`<span title=${actor.subject}><${Text} of=${actor.name ?? actor.subject} /></span>`
    : html`<span class="muted">no valid token</span>`;

export function Audit() {
  const [sandbox, filter] = useState();
  const page = usePaged(`${EXTRAS}/audit`, { sandbox }, { every: 5000 });
  const columns = {
    Action: (entry) => html`<${Text} mono of=${entry.action} />`,
    On: (entry) => entry.target && html`<${Text} of=${entry.target} />`,
    By: (entry) => html`<${Actor} actor=${entry.actor} />`,
    Project: scope().operator && ((entry) => entry.project),
    From: (entry) => entry.address && html`<${Text} of=${entry.address} />`,
    Result: (entry) => html`<span title="Request ${entry.requestId}"><${Result} status=${entry.status} /></span>`,
    When: (entry) => html`<${When} at=${entry.time} />`,
  };
  const empty = sandbox
    ? html`<${Empty}>Nothing is on record for a sandbox of that name.<//>`
    : html`<${Empty} command="pinfold run -- node -v">Nobody has done anything yet.<//>`;
  return html`<${Heading} title="Audit log"><${Filter} label="Sandbox" onChange=${filter} /><//>
    <${Loaded} from=${page}>
      ${({ entries }) => html`<${Table} label="Audit log" columns=${columns} rows=${entries} keyOf=${({ id }) => id} empty=${empty} />`}
    <//>
    ${page.pager}`;
}
