import { get, sandboxPath } from "../lib/api.js";
import { html } from "../lib/html.js";
import { useLive } from "../lib/live.js";
import { scope } from "../lib/login.js";
import { link } from "../lib/route.js";
import { Empty, Heading, Loaded, Status, TimeLeft } from "../parts/bits.js";
import { SandboxActions } from "./sandbox/actions.js";
import { Commands } from "./sandbox/commands.js";
import { Files } from "./sandbox/files.js";
import { Network } from "./sandbox/network.js";
import { Overview } from "./sandbox/overview.js";
import { Previews } from "./sandbox/previews.js";
import { Terminals } from "./sandbox/terminals.js";
import { Users } from "./sandbox/users.js";

const TABS = [
  { title: "Overview", Tab: Overview },
  { title: "Terminal", Tab: Terminals, needs: "runs", onlyRunning: true },
  { title: "Commands", Tab: Commands },
  { title: "Files", Tab: Files, onlyRunning: true },
  { title: "Users", Tab: Users, needs: "seesSandbox", onlyRunning: true },
  { title: "Previews", Tab: Previews },
  { title: "Network", Tab: Network, needs: "seesSandbox" },
];

export function Sandbox({ name, rest: [chosen, item] }) {
  const found = useLive(() => get(sandboxPath(name)), [name]);
  const sandbox = found.data?.sandbox;
  const tabs = TABS.filter(({ needs }) => !needs || scope()[needs]);
  const tab = tabs.find(({ title }) => title.toLowerCase() === chosen) ?? tabs[0];
  const state =
    sandbox &&
    html`<${Status} of=${sandbox.pinfoldPaused ? "paused" : sandbox.status} />
      ${sandbox.expiresAt && html`<span class="muted"><${TimeLeft} until=${sandbox.expiresAt} /> left</span>`}`;
  return html`<${Heading} title=${name} parent=${scope().seesProject && "Sandboxes"} beside=${state}>
      ${sandbox && html`<${SandboxActions} sandbox=${sandbox} onItsPage />`}
    <//>
    <${Loaded} from=${found}>
      ${({ session }) => html`<nav class="tabs" aria-label="This sandbox">
          ${tabs.map(
            (each) => html`<a href=${link("sandboxes", name, each.title.toLowerCase())}
              aria-current=${each === tab ? "page" : null}>${each.title}</a>`,
          )}
        </nav>
        ${tab.onlyRunning && sandbox.status !== "running"
          ? html`<${Empty} command="pinfold resume ${name}">This sandbox is not running.<//>`
          : html`<${tab.Tab} key=${session.id} sandbox=${sandbox} session=${session} item=${item} />`}`}
    <//>`;
}
