// Tables, which a narrow screen shows as cards, and the paging of the API's lists.

import { get } from "../lib/api.js";
import { html, useState } from "../lib/html.js";
import { useLive } from "../lib/live.js";

const PAGE = 50;
const STEP = 200;

/** `columns` maps each title to the function that fills its cell. "Actions" is set to the right. */
export function Table({ label, columns, rows, keyOf, empty, current }) {
  // A directory may have 100,000 entries, which no browser draws in good time.
  const [most, setMost] = useState(STEP);
  if (!rows.length) return empty;
  const shown = Object.entries(columns).filter(([, cell]) => cell);
  const kind = (title) => (title === "Actions" ? "row-actions" : "");
  return html`<div class="table">
      <table aria-label=${label}>
        <thead>
          <tr>${shown.map(([title]) => html`<th scope="col" class=${kind(title)}><span>${title}</span></th>`)}</tr>
        </thead>
        <tbody>
          ${rows.slice(0, most).map(
            (row, index) => html`<tr key=${keyOf?.(row) ?? index} class=${current?.(row) ? "current" : ""}>
              ${shown.map(([title, cell]) => html`<td data-label=${title} class=${kind(title)}>${cell(row) || null}</td>`)}
            </tr>`,
          )}
        </tbody>
      </table>
    </div>
    ${rows.length > most &&
    html`<div class="pager">
      <span>${most} of ${rows.length.toLocaleString()}</span>
      <button onClick=${() => setMost(2 * most)}>Show more</button>
    </div>`}`;
}

/** `useLive` for one page of a list. Its `pager` has the buttons that turn the page. */
export function usePaged(path, query = {}, options) {
  const list = JSON.stringify([path, query]);
  const [turned, setTurned] = useState({});
  const cursors = turned.list === list ? turned.cursors : [];
  const cursor = cursors.at(-1);
  const page = useLive(() => get(path, { limit: PAGE, ...query, cursor }), [list, cursor], options);
  const next = page.data?.pagination.next;
  const turn = (to) => () => setTurned({ list, cursors: to });
  const pager =
    (next || cursor) &&
    html`<div class="pager">
      <button disabled=${!cursor} onClick=${turn(cursors.slice(0, -1))}>Newer</button>
      <button disabled=${!next} onClick=${turn([...cursors, next])}>Older</button>
    </div>`;
  return { ...page, pager };
}

export const Filter = ({ label, onChange }) =>
  html`<input type="search" aria-label=${label} placeholder=${label} maxlength="128"
    spellcheck=${false} onInput=${(event) => onChange(event.target.value.trim() || undefined)} />`;
