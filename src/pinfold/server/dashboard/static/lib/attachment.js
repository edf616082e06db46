// Joins an xterm.js to a terminal on the server, and joins it again when the link drops.

import { post, sessionPath } from "./api.js";
import { pause } from "./live.js";

const MAX_BACKLOG = 4 << 20;
const MESSAGE_BYTES = 64 << 10;
const RETRY_MS = 1000;
const RESET = "\x1bc";

/** Calls `report` with its state, in words. Returns what detaches it. */
export function attach(screen, sessionId, id, report) {
  let socket, ended;
  let held; // What is typed while the page catches up with a flood, such as the Ctrl-C that ends it.
  const size = () => ({ cols: screen.cols, rows: screen.rows });
  const send = (message) => socket?.readyState === WebSocket.OPEN && socket.send(message);
  const end = (why) => {
    ended = true;
    report(why);
  };

  function type(bytes) {
    if (held) return held.push(bytes);
    for (let at = 0; at < bytes.length; at += MESSAGE_BYTES) {
      send(bytes.subarray(at, at + MESSAGE_BYTES));
    }
  }
  screen.onData((text) => type(new TextEncoder().encode(text)));
  screen.onBinary((text) => type(Uint8Array.from(text, (each) => each.charCodeAt(0))));
  screen.onResize(() => send(JSON.stringify({ type: "resize", ...size() })));

  function resume() {
    const typed = held ?? [];
    held = undefined;
    typed.forEach(type);
    report("Connected");
  }

  function hear({ type: kind, code, reason, error }) {
    if (kind === "attached") resume();
    else if (kind === "redraw") screen.write(RESET);
    else if (kind === "exit") end(reason?.message ?? `Exited with ${code}`);
    else if (kind === "error") end(error.message);
  }

  /** Returns whether it left because of a flood. */
  async function converse() {
    const { url, token } = await post(`${sessionPath(sessionId)}/interactive`);
    if (ended) return;
    // The page's own origin, which is the only one that its policy lets it reach.
    const address = new URL(`${new URL(url).pathname}?token=${token}`, location.origin);
    address.protocol = address.protocol.replace("http", "ws");
    socket = Object.assign(new WebSocket(address), { binaryType: "arraybuffer" });
    socket.onopen = () => send(JSON.stringify({ type: "attach", id, ...size() }));
    const flooded = await new Promise((leave) => {
      let backlog = 0;
      socket.onclose = () => leave(false);
      socket.onmessage = ({ data }) => {
        if (typeof data === "string") return hear(JSON.parse(data));
        screen.write(new Uint8Array(data), () => (backlog -= data.byteLength));
        // A browser cannot slow a WebSocket down. Joining again skips to the present screen.
        if ((backlog += data.byteLength) > MAX_BACKLOG) leave(true);
      };
    });
    socket.onmessage = null;
    socket.close();
    if (flooded) held = [];
    if (!ended) await new Promise((drawn) => screen.write("", drawn));
    return flooded;
  }

  (async () => {
    while (!ended) {
      const flooded = await converse().catch((error) => {
        if (error.status >= 400 && error.status < 500 && error.status !== 429) end(error.message);
      });
      if (flooded) continue;
      held = undefined; // After an outage, old keys could reach another program than was meant.
      if (!ended) report("Reconnecting…");
      await pause(RETRY_MS);
    }
  })();

  return () => {
    ended = true;
    if (socket) socket.onmessage = null;
    socket?.close();
  };
}
