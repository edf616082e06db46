// Preact, with templates in place of JSX. A value in a template is text, and never markup.

import htm from "../vendor/htm.js";
import { useEffect, useState } from "../vendor/preact-hooks.js";
import { h } from "../vendor/preact.js";

export { render } from "../vendor/preact.js";
export { useEffect, useLayoutEffect, useRef, useState } from "../vendor/preact-hooks.js";
export const html = htm.bind(h);

/** A value outside any component. `use` draws its caller again whenever it is set. */
export function shared(value) {
  const watchers = new Set();
  return {
    get: () => value,
    set(next) {
      value = next;
      for (const watcher of watchers) watcher({});
    },
    use() {
      const [, redraw] = useState();
      const seen = value;
      useEffect(() => {
        watchers.add(redraw);
        if (value !== seen) redraw({});
        return () => watchers.delete(redraw);
      }, []);
      return value;
    },
  };
}
