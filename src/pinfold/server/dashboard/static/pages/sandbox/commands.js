import { get, post, records, segment, sessionPath } from "../../lib/api.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "../../lib/html.js";
import { pause, refresh, useLive } from "../../lib/live.js";
import { scope } from "../../lib/login.js";
import { go, link } from "../../lib/route.js";
import { plainOutput, quote } from "../../lib/text.js";
import { formatDuration } from "../../lib/units.js";
import { Action, notify } from "../../parts/action.js";
import { Badge, Empty, Loaded, Problem, Section, Text, When } from "../../parts/bits.js";
import { Table } from "../../parts/table.js";

const MAX_CHARACTERS = 200_000;
const MAX_PIECES = 2000;
const DRAW_MS = 100;

const lineOf = ({ name, args }) => [name, ...args].map(quote).join(" ");
const shortened = (line, most) => (line.length > most ? `${line.slice(0, most)}…` : line);

function Outcome({ command: { exitCode, exitReason } }) {
  if (exitCode === null) return html`<${Badge} tone="warn">running<//>`;
  const words = exitReason?.code.replaceAll("_", " ") ?? `exit ${exitCode}`;
  return html`<${Badge} tone=${exitCode ? "bad" : "good"}>${words}<//>`;
}

export function Commands({ sandbox, session, item: chosen }) {
  const path = `${sessionPath(session.id)}/cmd`;
  const found = useLive(() => get(path), [], { every: 2000 });
  const address = (id) => ["sandboxes", sandbox.name, "commands", id];

  async function run(event) {
    event.preventDefault();
    const input = event.target.elements.line;
    const line = input.value;
    input.value = ""; // Now, or a second Enter would run it again.
    try {
      const { command } = await post(path, { command: "sh", args: ["-c", line] });
      if (input.isConnected) go(...address(command.id));
    } catch (error) {
      input.value ||= line;
      notify(error.message, { failed: true });
    }
    refresh();
  }
  const columns = {
    Command: (each) => html`<a href=${link(...address(each.id))}><${Text} mono of=${shortened(lineOf(each), 80)} /></a>`,
    Outcome: (each) => html`<${Outcome} command=${each} />`,
    User: (each) => each.user && html`<${Text} of=${each.user} />`,
    Started: (each) => html`<${When} at=${each.startedAt} />`,
    Took: (each) => each.durationMs !== undefined && formatDuration(each.durationMs),
  };
  const empty = html`<${Empty} command="pinfold exec ${sandbox.name} -- uname -a">This session has run nothing.<//>`;
  return html`${scope().runs && sandbox.status === "running" &&
    html`<form class="toolbar" onSubmit=${run}>
      <input class="mono wide" name="line" aria-label="Command to run" placeholder="A line for sh"
        required autocomplete="off" autocapitalize="off" spellcheck=${false} />
      <button class="primary">Run</button>
    </form>`}
    <${Loaded} from=${found}>
      ${({ commands }) => {
        const command = commands.find((each) => each.id === chosen);
        return html`${command && html`<${Output} key=${chosen} command=${command} path="${path}/${segment(chosen)}" />`}
          <${Table} label="Commands" columns=${columns} rows=${commands} keyOf=${(each) => each.id}
            current=${(each) => each === command} empty=${empty} />`;
      }}
    <//>`;
}

/** The end of an output, in pieces of one stream each. */
class Tail {
  pieces = [];
  size = 0;
  cut = false;

  add(stream, text) {
    if (this.pieces.at(-1)?.stream === stream) this.pieces.at(-1).text += text;
    else this.pieces.push({ stream, text });
    this.size += text.length;
    while (this.size > MAX_CHARACTERS || this.pieces.length > MAX_PIECES) {
      const [first] = this.pieces;
      const excess = this.pieces.length > MAX_PIECES ? Infinity : this.size - MAX_CHARACTERS;
      this.size -= Math.min(excess, first.text.length);
      if (!(first.text = first.text.slice(excess))) this.pieces.shift();
      this.cut = true;
    }
  }
}

function useOutput(path) {
  const [shown, show] = useState({ tail: new Tail() });
  useEffect(() => {
    const reading = new AbortController();
    let drawing;
    async function read() {
      const tail = new Tail();
      for await (const { stream, data } of records(`${path}/logs`, { signal: reading.signal })) {
        if (stream === "error") throw new Error(data.message);
        if (data) tail.add(stream, data);
        drawing ??= setTimeout(() => show({ tail }, (drawing = undefined)), DRAW_MS);
      }
      clearTimeout(drawing);
      show({ tail, ended: true });
      refresh();
    }
    (async () => {
      while (!reading.signal.aborted) {
        try {
          return await read();
        } catch (error) {
          if (error.status >= 400 && error.status < 500) return show((last) => ({ ...last, error }));
          await pause(2000); // The server is restarting, and will replay it.
        }
      }
    })();
    return () => reading.abort();
  }, []);
  return shown;
}

function Output({ command, path }) {
  const { tail, ended, error } = useOutput(path);
  const [element, atEnd] = [useRef(), useRef(true)];
  useLayoutEffect(() => element.current.scrollIntoView({ block: "nearest" }), []);
  useLayoutEffect(() => {
    if (atEnd.current) element.current.scrollTop = element.current.scrollHeight;
  });
  const note = ({ target }) => (atEnd.current = target.scrollHeight - target.scrollTop - target.clientHeight < 8);
  const signal = (verb, number) => html`<${Action} run=${() => post(`${path}/kill`, { signal: number })}>${verb}<//>`;
  const actions = html`<${Outcome} command=${command} />
    ${command.exitCode === null && scope().runs && [signal("Terminate", 15), signal("Kill", 9)]}`;
  return html`<${Section} title=${html`<${Text} mono of=${shortened(lineOf(command), 1000)} />`} actions=${actions}>
    ${tail.cut && html`<p class="muted">This is only its end. <code>pinfold logs</code> prints all that is kept.</p>`}
    <pre class="output" role="region" aria-label="Output" tabindex="0" ref=${element} onScroll=${note}>
      ${tail.pieces.map(({ stream, text }) => html`<span class=${stream}>${plainOutput(text)}</span>`)}
      ${!tail.size && html`<span class="muted">${ended ? "It printed nothing." : "Waiting for output…"}</span>`}
    </pre>
    ${command.exitReason && html`<p class="muted"><${Text} of=${command.exitReason.message} /></p>`}
    <${Problem} error=${error} />
  <//>`;
}
