import { SANDBOXES } from "../lib/api.js";
import { html, useState } from "../lib/html.js";
import { scope } from "../lib/login.js";
import { Action } from "../parts/action.js";
import { Empty, Heading, Loaded, SandboxLink, Status, TimeLeft, When } from "../parts/bits.js";
import { Sparkline, useActivity } from "../parts/charts.js";
import { Filter, Table, usePaged } from "../parts/table.js";
import { SandboxActions } from "./sandbox/actions.js";
import { askToCreate } from "./sandbox/creation.js";

const SPARKLINE_SAMPLES = 30;

function timeLeft({ expiresAt, pinfoldFilesExpireAt: filesExpireAt }) {
  if (filesExpireAt) return html`Files expire <${When} at=${filesExpireAt} />`;
  return expiresAt && html`<${TimeLeft} until=${expiresAt} />`;
}

export function Sandboxes() {
  const [namePrefix, filter] = useState();
  const page = usePaged(SANDBOXES, { namePrefix });
  const running = page.data?.sandboxes.filter((each) => each.status === "running") ?? [];
  const activity = useActivity(running.map((each) => each.name), SPARKLINE_SAMPLES);
  const sparkline = (measure) => (box) => html`<${Sparkline} session=${activity.get(box.name)} measure=${measure} />`;
  const columns = {
    Name: (box) => html`<${SandboxLink} name=${box.name} />`,
    State: (box) => html`<${Status} of=${box.pinfoldPaused ? "paused" : box.status} />`,
    "Time left": timeLeft,
    CPU: sparkline("CPU"),
    Memory: sparkline("Memory"),
    Image: (box) => box.image,
    Created: (box) => html`<${When} at=${box.createdAt} />`,
    Actions: scope().managesProject && ((box) => html`<${SandboxActions} sandbox=${box} />`),
  };
  const empty = namePrefix
    ? html`<${Empty}>No sandbox's name starts with that.<//>`
    : html`<${Empty} command="pinfold create dev">There are no sandboxes yet.<//>`;
  return html`<${Heading} title="Sandboxes">
      <${Filter} label="Name starts with" onChange=${filter} />
      ${scope().managesProject && html`<${Action} class="primary" run=${() => askToCreate()}>New sandbox<//>`}
    <//>
    <${Loaded} from=${page}>
      ${({ sandboxes }) =>
        html`<${Table} label="Sandboxes" columns=${columns} rows=${sandboxes} keyOf=${(box) => box.name} empty=${empty} />`}
    <//>
    ${page.pager}`;
}
