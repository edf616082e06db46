import { get, post, remove, segment, sessionExtras } from "../../lib/api.js";
import { attach } from "../../lib/attachment.js";
import { html, useEffect, useRef, useState } from "../../lib/html.js";
import { refresh, useLive } from "../../lib/live.js";
import { go, link } from "../../lib/route.js";
import { visible } from "../../lib/text.js";
import { Action } from "../../parts/action.js";
import { Empty, Loaded, Text } from "../../parts/bits.js";
import { ask } from "../../parts/dialog.js";

export function Terminals({ sandbox, session, item: chosen }) {
  const path = `${sessionExtras(session.id)}/terminals`;
  const found = useLive(() => get(path), [], { every: 5000 });
  const address = (...id) => ["sandboxes", sandbox.name, "terminal", ...id];

  async function start() {
    const { terminal } = await post(path, { env: { TERM: "xterm-256color", COLORTERM: "truecolor" } });
    go(...address(terminal.command.id));
  }
  const close = () =>
    ask({
      title: "Close this terminal?",
      text: "Its programs are hung up. If you only leave the page, they run on.",
      verb: "Close terminal",
      danger: true,
      async run() {
        await remove(`${path}/${segment(chosen)}`);
        go(...address());
      },
    });

  return html`<${Loaded} from=${found}>
    ${({ terminals }) => html`<div class="toolbar">
        <nav class="chips" aria-label="Terminals">
          ${terminals.toReversed().map(
            ({ name, command }, index) => html`<a key=${command.id} href=${link(...address(command.id))}
              aria-current=${command.id === chosen ? "page" : null}>
              ${visible(name ?? `Terminal ${index + 1}`)}${command.user && ` (${visible(command.user)})`}
            </a>`,
          )}
        </nav>
        <div class="actions">
          ${terminals.some(({ command }) => command.id === chosen) && html`<${Action} run=${close}>Close<//>`}
          <${Action} class="primary" run=${start}>New terminal<//>
        </div>
      </div>
      ${chosen
        ? html`<${Screen} key=${chosen} sessionId=${session.id} id=${chosen} />`
        : html`<${Empty} command="pinfold shell ${sandbox.name}">
            ${terminals.length ? "Join a terminal above, or open a new one." : "No terminal is open."}
          <//>`}`}
  <//>`;
}

function Screen({ sessionId, id }) {
  const [element, status] = [useRef(), useRef()];
  const [state, setState] = useState("Connecting…");
  useEffect(() => {
    let left, leave;
    // It is most of the dashboard's weight, so only this page loads it.
    import("../../lib/xterm.js").then(({ openTerminal }) => {
      if (left) return;
      const screen = openTerminal(element.current);
      // Tab belongs to the program, so the keyboard needs another way out.
      screen.attachCustomKeyEventHandler((event) => {
        // Many layouts type a backslash with AltGr, which may count as Ctrl and Alt.
        const leaves = event.ctrlKey && !event.altKey && (event.key === "\\" || event.code === "Backslash");
        if (leaves) status.current.focus();
        return !leaves;
      });
      const detach = attach(screen, sessionId, id, (words) => {
        setState(words);
        refresh();
      });
      screen.focus();
      leave = () => {
        detach();
        screen.dispose();
      };
    }, () => setState("The terminal could not be loaded. Reload the page."));
    return () => {
      left = true;
      leave?.();
    };
  }, []);
  return html`<div class="screen"><div ref=${element} /></div>
    <div class="toolbar muted">
      <span role="status" tabindex="-1" ref=${status}><${Text} of=${state} /></span>
      <span><kbd>Ctrl</kbd> <kbd>\\</kbd> moves the keyboard out of the terminal</span>
    </div>`;
}
