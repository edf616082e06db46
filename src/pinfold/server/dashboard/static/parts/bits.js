// The small things that every page is made of.

import { html, useEffect } from "../lib/html.js";
import { useNow } from "../lib/live.js";
import { link } from "../lib/route.js";
import { visible } from "../lib/text.js";
import { formatDuration, formatSize, roughDuration } from "../lib/units.js";

const NEARLY_FULL = 0.9;

export function Heading({ title, parent, beside, children }) {
  useEffect(() => {
    document.title = `${visible(title)} · Pinfold`;
    // So that the keyboard and a screen reader start at the new page.
    document.querySelector("h1").focus({ preventScroll: true });
  }, [title]);
  return html`<div class="heading">
    <div class="title">
      ${parent && html`<a href=${link(parent.toLowerCase())}>${parent}</a><span aria-hidden="true">/</span>`}
      <h1 tabindex="-1">${visible(title)}</h1>
      ${beside}
    </div>
    <div class="actions">${children}</div>
  </div>`;
}

/** A name or a line from a sandbox, or from another user. */
export const Text = ({ of, mono }) => html`<bdi class=${mono ? "mono" : ""}>${visible(of)}</bdi>`;

/** One of the server's, which puts commands between backticks. */
export const Message = ({ of }) =>
  html`<bdi>${visible(of).split(/`(pinfold [^`]*)`/).map((part, index) => (index % 2 ? html`<code>${part}</code>` : part))}</bdi>`;

export const Badge = ({ tone = "plain", children }) =>
  html`<span class="badge ${tone}">${children}</span>`;

const TONES = {
  running: "good",
  ready: "good",
  pending: "warn",
  starting: "warn",
  stopping: "warn",
  snapshotting: "warn",
  restarting: "bad",
  failed: "bad",
};
export const Status = ({ of }) => html`<${Badge} tone=${TONES[of]}>${of}<//>`;

export const Empty = ({ command, children }) =>
  html`<div class="empty">
    <p>${children}</p>
    ${command && html`<pre><code>${command}</code></pre>`}
  </div>`;

export const Problem = ({ error }) =>
  error && html`<p class="problem" role="alert"><${Message} of=${error.message ?? error} /></p>`;

/** Gives the data of a `useLive` to its child, a function, once there is some. */
export function Loaded({ from, children }) {
  if (from.error) return html`<${Problem} error=${from.error} />`;
  return from.data ? children(from.data) : html`<p class="loading" role="status">Loading…</p>`;
}

export function When({ at }) {
  const ahead = at - useNow();
  const span = roughDuration(Math.abs(ahead));
  const words = Math.abs(ahead) < 5000 ? "just now" : ahead > 0 ? `in ${span}` : `${span} ago`;
  const date = new Date(at);
  // A sandbox may give its files any time at all.
  if (isNaN(date)) return "never";
  return html`<time datetime=${date.toISOString()} title=${date.toLocaleString()}>${words}</time>`;
}

export function TimeLeft({ until }) {
  const left = until - useNow();
  return html`<span class=${left < 60_000 ? "urgent" : ""}>${left < 1000 ? "0s" : formatDuration(left)}</span>`;
}

export function Use({ used, limit }) {
  const share = Math.min(1, used / limit);
  return html`<span class="use">
    <span class="bar ${share >= NEARLY_FULL ? "full" : ""}"><span style=${{ width: `${100 * share}%` }} /></span>
    ${formatSize(used)} of ${formatSize(limit)}
  </span>`;
}

/** `of` maps each label to its value. One without a value is left out. */
export const Facts = ({ of }) =>
  html`<dl class="facts">
    ${Object.entries(of).map(
      ([label, value]) => value && html`<div key=${label}><dt>${label}</dt><dd>${value}</dd></div>`,
    )}
  </dl>`;

export const Section = ({ title, actions, children }) =>
  html`<section>
    <div class="heading"><h2>${title}</h2><div class="actions">${actions}</div></div>
    ${children}
  </section>`;

export const SandboxLink = ({ name }) => html`<a href=${link("sandboxes", name)}>${name}</a>`;
export const DriveLink = ({ name }) => html`<a href=${link("drives", name)}>${name}</a>`;
