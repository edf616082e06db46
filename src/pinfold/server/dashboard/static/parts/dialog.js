// Forms that ask before something is done. One that fails stays open, with what was typed.

import { html, shared, useLayoutEffect, useRef, useState } from "../lib/html.js";
import { refresh } from "../lib/live.js";
import { visible } from "../lib/text.js";
import { notify } from "./action.js";
import { Problem } from "./bits.js";

const asked = shared(null);

/**
 * Opens `{title, text, fields, verb, danger, run}`. `run` gets the fields' values by name, with
 * undefined for a blank one. A field is `{label, value, hint, placeholder, required, parse}`, with
 * `choices` for a menu or `check` for a box.
 */
export const ask = (question) => asked.set({ ...question, key: Symbol() });

export function Dialogs() {
  const question = asked.use();
  useLayoutEffect(() => () => asked.set(null), []);
  return question && html`<${Dialog} key=${question.key} question=${question} />`;
}

function Dialog({ question }) {
  const { title, text, verb, danger, run } = question;
  const fields = Object.entries(question.fields ?? {}).filter(([, field]) => field);
  const element = useRef();
  const [{ busy, error }, setState] = useState({});
  useLayoutEffect(() => element.current.showModal(), []);
  const close = () => element.current?.close();

  async function submit(event) {
    event.preventDefault();
    if (busy) return;
    setState({ busy: true });
    try {
      const form = new FormData(event.target);
      await run(Object.fromEntries(fields.map(([name, field]) => [name, valueOf(field, form.get(name))])));
      close();
    } catch (error) {
      if (element.current?.open) setState({ error });
      else notify(error.message, { failed: true }); // Closing it did not stop the call.
    }
    refresh();
  }

  return html`<dialog ref=${element} aria-labelledby="dialog-title"
    onClose=${() => asked.get() === question && asked.set(null)}>
    <form onSubmit=${submit}>
      <h2 id="dialog-title">${visible(title)}</h2>
      ${text && html`<p>${text}</p>`}
      ${fields.length > 0 &&
      html`<div class="fields">${fields.map(([name, field]) => html`<${Field} name=${name} ...${field} />`)}</div>`}
      <${Problem} error=${error} />
      <div class="actions">
        <button type="button" onClick=${close}>Cancel</button>
        <button class=${danger ? "primary danger" : "primary"} aria-busy=${busy}>${verb}</button>
      </div>
    </form>
  </dialog>`;
}

function valueOf({ label, check, parse }, typed) {
  if (check) return typed !== null;
  const text = typed.trim();
  try {
    return text ? (parse ? parse(text) : text) : undefined;
  } catch (error) {
    throw new Error(`${label}: ${error.message}`);
  }
}

function Field({ name, label, value, hint, placeholder, required, choices, check, half }) {
  const common = { name, id: `field-${name}`, "aria-describedby": hint && `hint-${name}` };
  const labelled = html`<label for=${common.id}>${label}</label>`;
  const hinted = hint && html`<small id=${`hint-${name}`}>${hint}</small>`;
  if (check) {
    return html`<div class="field check">
      <input type="checkbox" defaultChecked=${value} ...${common} />${labelled}${hinted}
    </div>`;
  }
  const input = choices
    ? html`<select ...${common}>${choices.map(([key, words]) => html`<option value=${key}>${words}</option>`)}</select>`
    : html`<input defaultValue=${value} placeholder=${placeholder} required=${required}
        autocomplete="off" autocapitalize="off" spellcheck=${false} ...${common} />`;
  return html`<div class="field ${half ? "half" : ""}">${labelled}${input}${hinted}</div>`;
}
