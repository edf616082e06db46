// Buttons that do something at once, and the notices that say how it went.

import { html, shared, useState } from "../lib/html.js";
import { refresh } from "../lib/live.js";
import { Message } from "./bits.js";

const NOTICE_MS = 6000;
const notice = shared(null);

/** A failure stays until it is dismissed. */
export function notify(text, { failed } = {}) {
  const shown = { text, failed };
  notice.set(shown);
  if (!failed) setTimeout(() => notice.get() === shown && notice.set(null), NOTICE_MS);
}

export function Notices() {
  const shown = notice.use();
  return html`<div class="notices" role="status">
    ${shown &&
    html`<div class="notice ${shown.failed ? "failed" : ""}">
      <${Message} of=${shown.text} />
      <button class="quiet" onClick=${() => notice.set(null)}>Dismiss</button>
    </div>`}
  </div>`;
}

/** It stays enabled while `run` is at work, since a disabled button would lose the focus. */
export function Action({ run, label, children, ...rest }) {
  const [busy, setBusy] = useState(false);
  async function press() {
    if (busy) return;
    setBusy(true);
    try {
      await run();
    } catch (error) {
      notify(error.message, { failed: true });
    }
    setBusy(false);
    refresh();
  }
  return html`<button type="button" aria-label=${label} aria-busy=${busy} onClick=${press} ...${rest}>
    ${children}
  </button>`;
}
