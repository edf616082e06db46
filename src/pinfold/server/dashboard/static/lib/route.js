// The page's address, after the #. Opening one never changes anything on the server.

import { shared } from "./html.js";

function parse() {
  try {
    return location.hash.split("/").slice(1).filter(Boolean).map(decodeURIComponent);
  } catch {
    return ["unknown"];
  }
}

const route = shared(parse());
addEventListener("hashchange", () => route.set(parse()));

export const useRoute = route.use;
export const link = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;
export const go = (...parts) => location.assign(link(...parts));
