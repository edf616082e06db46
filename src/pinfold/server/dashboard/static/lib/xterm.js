// xterm.js, under a policy that forbids inline styles.
//
// It styles itself with <style> elements and style attributes. The same rules are allowed through
// the CSSOM, which only a script can reach, so the elements that it makes are given that way.

import { FitAddon } from "../vendor/xterm-fit.js";
import { Terminal } from "../vendor/xterm.js";

customElements.define(
  "adopted-style",
  class extends HTMLElement {
    #sheet = new CSSStyleSheet();
    set textContent(rules) {
      this.#sheet.replaceSync(rules);
    }
    connectedCallback() {
      document.adoptedStyleSheets = [...document.adoptedStyleSheets, this.#sheet];
    }
    disconnectedCallback() {
      document.adoptedStyleSheets = document.adoptedStyleSheets.filter((each) => each !== this.#sheet);
    }
  },
);

function setAttribute(name, value) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
}

const create = document.createElement.bind(document);
document.createElement = (tag) =>
  tag === "style" ? create("adopted-style") : Object.assign(create(tag), { setAttribute });

/** xterm.js loops as often as these sequences say, so a dozen bytes would freeze the page. */
function boundCounts(terminal) {
  const bounds = { L: "rows", M: "rows", S: "rows", T: "rows", I: "cols", Z: "cols", b: "cols" };
  for (const [final, side] of Object.entries(bounds)) {
    // The public parser hands out only a copy of the parameters.
    terminal._core.registerCsiHandler({ final }, ({ params }) => {
      params[0] = Math.min(params[0], terminal[side]);
      return false;
    });
  }
}

/** A terminal that fills `element`. It has no add-on for the clipboard, and opens no link. */
export function openTerminal(element) {
  const style = getComputedStyle(element);
  const terminal = new Terminal({
    fontFamily: style.fontFamily,
    fontSize: 14,
    scrollback: 5000,
    theme: { background: style.backgroundColor, foreground: style.color },
    linkHandler: { activate() {} },
  });
  boundCounts(terminal);
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.open(element);
  fit.fit();
  const observer = new ResizeObserver(() => fit.fit());
  observer.observe(element);
  terminal.loadAddon({ activate() {}, dispose: () => observer.disconnect() });
  return terminal;
}
