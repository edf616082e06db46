// What surrounds every page: its menu, the server's warnings, dialogs and notices.

import { EXTRAS, get } from "../lib/api.js";
import { html, useLayoutEffect, useState } from "../lib/html.js";
import { useLive, useReachable } from "../lib/live.js";
import { scope, signOut } from "../lib/login.js";
import { link } from "../lib/route.js";
import { Notices } from "./action.js";
import { Badge, Message } from "./bits.js";
import { Dialogs } from "./dialog.js";

const THEME_KEY = "pinfold.theme.v1";
const THEMES = { auto: "Auto", light: "Light", dark: "Dark" };
const MAX_WARNINGS = 3;

document.documentElement.dataset.theme = localStorage.getItem(THEME_KEY) ?? "auto";

export const Brand = () => html`<a class="brand" href="#/"><img src="icon.svg" alt="" />Pinfold</a>`;

export function Frame({ section, children }) {
  const may = scope();
  const sections = {
    sandboxes: may.seesProject ? "Sandboxes" : "Sandbox",
    drives: may.seesProject && "Drives",
    snapshots: may.seesProject && "Snapshots",
    tokens: may.seesSandbox && "Tokens",
    audit: may.seesProject && "Audit log",
  };
  const role = may.operator ? "operator" : may.user ? `user ${may.user}` : may.sandbox && "one sandbox";
  return html`<button class="skip" onClick=${() => document.querySelector("h1").focus()}>Skip to the page</button>
    <header>
      <${Brand} />
      <nav aria-label="Sections">
        ${Object.entries(sections).map(
          ([key, title]) =>
            title && html`<a href=${link(key)} aria-current=${key === section ? "page" : null}>${title}</a>`,
        )}
      </nav>
      <div class="account">
        <span class="project" title="The project">${may.project}</span>
        ${role && html`<${Badge}>${role}<//>`} ${may.readOnly && html`<${Badge}>read-only<//>`}
        <${Theme} />
        <button class="quiet" onClick=${signOut}>Sign out</button>
      </div>
    </header>
    <main>
      ${!useReachable() && html`<p class="problem" role="alert">The server cannot be reached. Trying again…</p>`}
      ${may.seesSandbox && html`<${Warnings} />`} ${children}
    </main>
    <${Dialogs} /><${Notices} />`;
}

function Theme() {
  const [theme, setTheme] = useState(document.documentElement.dataset.theme);
  useLayoutEffect(() => {
    localStorage.setItem(THEME_KEY, (document.documentElement.dataset.theme = theme));
  }, [theme]);
  return html`<select class="quiet" aria-label="Theme" value=${theme} onChange=${(e) => setTheme(e.target.value)}>
    ${Object.entries(THEMES).map(([key, title]) => html`<option value=${key}>${title}</option>`)}
  </select>`;
}

function Warnings() {
  const warnings = useLive(() => get(`${EXTRAS}/warnings`), [], { every: 30_000 }).data?.warnings ?? [];
  const lines = warnings.map((each) => html`<p><${Message} of=${each.message} /></p>`);
  const hidden = lines.splice(MAX_WARNINGS);
  return html`<div class="warnings" role="status" aria-label="Warnings">
    ${lines.length ? lines : null}
    ${hidden.length ? html`<details><summary>${hidden.length} more</summary>${hidden}</details>` : null}
  </div>`;
}
