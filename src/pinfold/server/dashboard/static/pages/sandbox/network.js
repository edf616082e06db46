import { get, patch, sandboxExtras, sandboxPath } from "../../lib/api.js";
import { html } from "../../lib/html.js";
import { useLive } from "../../lib/live.js";
import { scope } from "../../lib/login.js";
import { formatSize, parseList } from "../../lib/units.js";
import { Badge, Empty, Facts, Loaded, Section, Text, When } from "../../parts/bits.js";
import { ask } from "../../parts/dialog.js";
import { Table } from "../../parts/table.js";
import { allowing, describePolicy, parseAllowed } from "./policy.js";

const TONES = { allowed: "good", denied: "bad", blocked: "bad", failed: "warn" };
// The sandbox chose what it asked for. It must not get `*.com` allowed by looking that up.
const ONE_HOST = /^[\w.:-]+$/;

const targetOf = (connection) => connection.host ?? connection.address;

export function Network({ sandbox: { name, networkPolicy: policy } }) {
  const path = `${sandboxExtras(name)}/network`;
  const found = useLive(() => Promise.all([get(`${path}/log`), get(`${path}/suggestion`)]), [], { every: 2000 });
  const widen = (more) => patch(sandboxPath(name), { networkPolicy: { ...more, merge: true } });
  const manages = scope().managesProject;

  const allowMore = () =>
    ask({
      title: `Let ${name} reach more`,
      text: "The rest of its policy, and its secrets, stay as they are.",
      fields: {
        words: { label: "Presets, domains and CIDRs", hint: "As in pypi, *.example.com", required: true, parse: parseList },
      },
      verb: "Allow",
      run: async ({ words = [] }) => widen(await parseAllowed(words)),
    });
  // It asks first, because the sandbox can move the rows under the pointer by connecting again.
  const allow = (host) =>
    ask({
      title: `Allow ${host}?`,
      text: `Whatever runs in ${name} can then send anything there.`,
      verb: "Allow",
      run: () => widen(allowing([host])),
    });
  const allowable = new Set(found.data?.[1].allow.filter((host) => ONE_HOST.test(host)));

  const columns = {
    To: (each) => html`<${Text} mono of=${targetOf(each) ?? "?"} />${each.protocol !== "dns" && html`<code>:${each.port}</code>`}
      ${each.count > 1 && html`<span class="muted"> ×${each.count}</span>`}`,
    Verdict: (each) => html`<${Badge} tone=${TONES[each.verdict]}>${each.verdict}<//>`,
    Protocol: (each) => each.protocol + (each.brokered ? ", brokered" : ""),
    Why: (each) => html`<${Text} of=${each.detail ?? each.rule} />`,
    "Out / in": (each) => each.sentBytes + each.receivedBytes > 0 && `${formatSize(each.sentBytes)} / ${formatSize(each.receivedBytes)}`,
    When: (each) => html`<${When} at=${each.startedAt} />`,
    Actions: manages && ((each) =>
      each.verdict === "denied" && allowable.has(targetOf(each)) &&
      html`<button aria-label="Allow ${targetOf(each)}" onClick=${() => allow(targetOf(each))}>Allow this</button>`),
  };
  const secrets = policy.injectionRules?.map((rule) => `${rule.domain} (${rule.headerNames.join(", ")})`);
  const facts = {
    "May reach": describePolicy(policy),
    "Never reaches": policy.deniedCIDRs?.join(", "),
    "Secrets go to": secrets?.join(", "),
  };
  const mayWiden = manages && policy.mode !== "allow-all";
  return html`<${Section} title="Policy" actions=${mayWiden && html`<button onClick=${allowMore}>Allow more</button>`}>
      <${Facts} of=${facts} />
    <//>
    <${Section} title="Connections">
      <${Loaded} from=${found}>
        ${([{ connections }]) => html`<${Table} label="Connections" columns=${columns} rows=${connections.toReversed()}
          empty=${html`<${Empty} command="pinfold exec ${name} -- curl -I https://example.com">It has tried to reach nothing.<//>`} />`}
      <//>
    <//>`;
}
