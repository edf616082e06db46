import { get, patch, post, sandboxExtras, sandboxPath } from "../../lib/api.js";
import { html } from "../../lib/html.js";
import { scope } from "../../lib/login.js";
import { parseNumber } from "../../lib/units.js";
import { Action } from "../../parts/action.js";
import { Badge, Empty, Section } from "../../parts/bits.js";
import { ask } from "../../parts/dialog.js";
import { Table } from "../../parts/table.js";

const VISIT_MS = 3_600_000;

/** A preview opens in a window of its own, with no handle on this one. It is never framed. */
export function Previews({ sandbox: { name, routes, privatePreviews } }) {
  const may = scope();

  async function changePorts(change) {
    const current = (await get(sandboxPath(name))).routes.map(({ port }) => port);
    await patch(sandboxPath(name), { ports: change(current) });
  }
  const expose = () =>
    ask({
      title: "Expose a port",
      text: privatePreviews ? "A visitor will need a token." : "Whoever can reach its URL can use it.",
      fields: { port: { label: "Port", required: true, parse: parseNumber } },
      verb: "Expose",
      run: ({ port }) => changePorts((ports) => [...ports, port]),
    });
  async function visit({ url }) {
    const { token } = await post(`${sandboxExtras(name)}/preview-token`, { expiration: VISIT_MS });
    open(`${url}/?pinfold_token=${encodeURIComponent(token)}`, "_blank", "noopener,noreferrer");
  }

  const columns = {
    Port: ({ port }) => String(port),
    URL: ({ url }) =>
      privatePreviews ? html`<code>${url}</code>` : html`<a class="mono" href=${url} target="_blank" rel="noopener noreferrer">${url}</a>`,
    Access: () => html`<${Badge} tone=${privatePreviews ? "good" : "plain"}>${privatePreviews ? "private" : "public"}<//>`,
    Actions: may.managesSandbox && ((route) => html`
      ${privatePreviews && html`<${Action} label="Open port ${route.port}" run=${() => visit(route)}>Open<//>`}
      ${may.managesProject &&
      html`<${Action} class="danger" label="Close port ${route.port}"
        run=${() => changePorts((ports) => ports.filter((port) => port !== route.port))}>Close<//>`}`),
  };
  const actions = may.managesProject && html`
    <${Action} run=${() => patch(sandboxPath(name), { privatePreviews: !privatePreviews })}>
      Make ${privatePreviews ? "public" : "private"}
    <//>
    <button class="primary" onClick=${expose}>Expose a port</button>`;
  return html`<${Section} title="Previews" actions=${actions}>
    <${Table} label="Previews" columns=${columns} rows=${routes} keyOf=${({ port }) => port}
      empty=${html`<${Empty} command="pinfold preview ${name} 3000">No port is exposed.<//>`} />
  <//>`;
}
