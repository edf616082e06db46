// Makes what a sandbox wrote safe to read. It is text already; these keep it from misleading.

const UNSEEN = /[\p{Cc}\p{Cs}\p{Bidi_Control}\u200b\u2028\u2029\ufeff]/gu;
// oxlint-disable-next-line no-control-regex -- Matching them is its job.
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)|[()][0-~])/g;

const spell = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** One line, with the characters spelled out that would hide or reorder its others. */
export const visible = (text) => String(text ?? "").replace(UNSEEN, spell);

/** The same for a file, which keeps its lines and tabs. */
export const visibleLines = (text) =>
  text.replaceAll("\r\n", "\n").replace(UNSEEN, (each) => ("\n\t".includes(each) ? each : spell(each)));

/** A command's output, without colours. Each state of a progress bar gets a line. */
export const plainOutput = (text) => visibleLines(text.replace(ESCAPES, "").replace(/\r+\n?/g, "\n"));

/** As one word of a shell's line. */
export const quote = (word) =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`;
