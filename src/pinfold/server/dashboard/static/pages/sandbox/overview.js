import { SANDBOXES } from "../../lib/api.js";
import { html } from "../../lib/html.js";
import { scope } from "../../lib/login.js";
import { MIB, formatDuration, formatSize, plural } from "../../lib/units.js";
import { DriveLink, Facts, Loaded, Section, Status, Text, When } from "../../parts/bits.js";
import { Chart, useActivity } from "../../parts/charts.js";
import { Table, usePaged } from "../../parts/table.js";
import { describePolicy } from "./policy.js";
import { Services } from "./services.js";

export function Overview({ sandbox }) {
  const lines = (things, draw) => {
    const entries = Object.entries(things ?? {});
    return entries.length > 0 && entries.map((entry) => html`<div>${draw(...entry)}</div>`);
  };
  const facts = {
    Image: sandbox.image,
    Engine: sandbox.engine,
    Resources: `${plural(sandbox.vcpus, "vCPU")}, ${formatSize(sandbox.memory * MIB)} memory, ${formatSize(sandbox.diskBytes)} disk`,
    Timeout: `${formatDuration(sandbox.timeout)}${sandbox.idle ? " after its last use" : ""}`,
    "When it stops": sandbox.persistent ? "Its files are saved" : "Its files are discarded",
    "May reach": describePolicy(sandbox.networkPolicy),
    Created: html`<${When} at=${sandbox.createdAt} />`,
    Drives: lines(sandbox.mounts, (path, { drive, mode }) =>
      html`<${DriveLink} name=${drive} /> at <${Text} mono of=${path} />${mode === "snapshot" && ", read-only"}`),
    Tags: lines(sandbox.tags, (key, value) => html`<${Text} of=${key} />: <${Text} of=${value} />`),
  };
  const sees = scope().seesSandbox;
  return html`${sees && sandbox.status === "running" && html`<${Charts} name=${sandbox.name} />`}
    <${Facts} of=${facts} />
    <${Services} sandbox=${sandbox} />
    ${sees && html`<${Sessions} name=${sandbox.name} />`}`;
}

function Charts({ name }) {
  const session = useActivity([name]).get(name);
  return html`<div class="charts">
    <${Chart} session=${session} measure="CPU" /><${Chart} session=${session} measure="Memory" />
  </div>`;
}

function Sessions({ name }) {
  const page = usePaged(`${SANDBOXES}/sessions`, { name, limit: 10 });
  const columns = {
    Started: (session) => html`<${When} at=${session.startedAt} />`,
    State: (session) => html`<${Status} of=${session.status} />`,
    Lasted: ({ duration }) => duration !== undefined && formatDuration(duration),
    "CPU time": ({ activeCpuDurationMs: used }) => used !== undefined && formatDuration(used),
    "Why it ended": ({ pinfoldStopReason }) => pinfoldStopReason && html`<${Text} of=${pinfoldStopReason.message} />`,
  };
  return html`<${Section} title="Sessions">
    <${Loaded} from=${page}>
      ${({ sessions }) => html`<${Table} label="Sessions" columns=${columns} rows=${sessions} />`}
    <//>
    ${page.pager}
  <//>`;
}
