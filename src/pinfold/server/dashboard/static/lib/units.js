// Durations and sizes, written as the command line writes them.

const DURATIONS = { d: 86_400_000, h: 3_600_000, m: 60_000, s: 1000 };
const SIZES = { T: 2 ** 40, G: 2 ** 30, M: 2 ** 20, K: 2 ** 10 };
export const MIB = SIZES.M;

export function formatDuration(ms) {
  if (ms < 1000) return `${Math.max(0, Math.round(ms))}ms`;
  const parts = [];
  for (const [unit, scale] of Object.entries(DURATIONS)) {
    const count = Math.floor(ms / scale);
    ms %= scale;
    if (count || parts.length) parts.push(count ? count + unit : "");
  }
  return parts.slice(0, 2).join("");
}

export function roughDuration(ms) {
  const [unit, scale] = Object.entries(DURATIONS).find(([, each]) => ms >= 0.98 * each) ?? ["s", 1000];
  return Math.round(ms / scale) + unit;
}

export function formatSize(bytes) {
  const [unit, scale] = Object.entries(SIZES).find(([, each]) => bytes >= each) ?? ["B", 1];
  return Number((bytes / scale).toFixed(1)) + unit;
}

export function parseDuration(text) {
  const spelled = text.toLowerCase().replaceAll(" ", "").replace(/^[\d.]+$/, "$&s");
  if (!/^(\d+(\.\d+)?[dhms])+$/.test(spelled)) throw new Error("write it like 30s, 10m or 1h30m.");
  const parts = [...spelled.matchAll(/([\d.]+)(\w)/g)];
  return Math.round(parts.reduce((sum, [, count, unit]) => sum + count * DURATIONS[unit], 0));
}

export function parseSize(text) {
  const found = text.toUpperCase().match(/^(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?$/);
  if (!found) throw new Error("write it like 512M or 2G.");
  return Math.round(found[1] * (SIZES[found[2]] ?? 1));
}

export const parseMib = (text) => Math.ceil(parseSize(text) / MIB);

export function parseNumber(text) {
  if (!/^\d+(\.\d+)?$/.test(text)) throw new Error("write a number, such as 2.");
  return Number(text);
}

export const parseList = (text) => text.split(/[\s,]+/).filter(Boolean);
export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
