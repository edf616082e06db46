// Network policies, to and from what people type and read.

import { EXTRAS, get } from "../../lib/api.js";

const isAddress = (text) => /^[\d./]+$/.test(text) || text.includes(":");
const asRange = (text) => (text.includes("/") ? text : `${text}/${text.includes(":") ? 128 : 32}`);

/** Exactly these names and addresses. A sandbox may have chosen them, so none is a preset. */
export const allowing = (hosts) => ({
  allow: hosts.filter((host) => !isAddress(host)),
  subnets: { allow: hosts.filter(isAddress).map(asRange) },
});

/** Of presets, domains and CIDRs, as `--allow` takes them. */
export async function parseAllowed(words) {
  const mayBePreset = words.some((word) => /^\w+$/.test(word));
  const { presets = {} } = mayBePreset ? await get(`${EXTRAS}/network/presets`) : {};
  const isPreset = (word) => Object.hasOwn(presets, word);
  return { ...allowing(words.filter((word) => !isPreset(word))), presets: words.filter(isPreset) };
}

export function describePolicy({ mode, allowedDomains = [], allowedCIDRs = [] }) {
  if (mode === "custom") return [...allowedDomains, ...allowedCIDRs].join(", ");
  return mode === "allow-all" ? "The whole internet" : "Nothing";
}
