// The archive in which the API takes files.

const BLOCK = 512;
const encoder = new TextEncoder();
const octal = (number, width) => number.toString(8).padStart(width - 1, "0");
const padding = (size) => new Uint8Array(-size & (BLOCK - 1));

function header(kind, size) {
  const block = new Uint8Array(BLOCK);
  const put = (offset, text) => block.set(encoder.encode(text), offset);
  put(0, "file");
  put(100, octal(0o644, 8));
  put(124, octal(size, 12));
  put(148, " ".repeat(8));
  put(156, kind);
  put(257, "ustar\x0000");
  put(148, `${octal(block.reduce((sum, byte) => sum + byte), 7)}\0`);
  return block;
}

/** A PAX record begins with its own length, those digits included. */
function record(key, value) {
  const rest = encoder.encode(` ${key}=${value}\n`).length;
  return `${rest + String(rest + String(rest).length).length} ${key}=${value}\n`;
}

/** Of the browser's `File`s, which are read only as it is sent. One that exists keeps its mode. */
export function tarOf(files) {
  const parts = files.flatMap((file) => {
    const extra = encoder.encode(record("path", file.name) + record("PINFOLD.keepmode", "1"));
    const described = [header("x", extra.length), extra, padding(extra.length)];
    return [...described, header("0", file.size), file, padding(file.size)];
  });
  return new Blob([...parts, new Uint8Array(2 * BLOCK)], { type: "application/x-tar" });
}
