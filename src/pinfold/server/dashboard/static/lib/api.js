// The public API, called with the login.

import { ApiError, send } from "./http.js";
import { noteRefusal, secret } from "./login.js";

export const SANDBOXES = "/v2/sandboxes";
export const EXTRAS = "/pinfold/v1";

/** One part of a path. Names come from addresses and sandboxes, and must lead nowhere else. */
export function segment(name) {
  if (/^\.{0,2}$/.test(name)) throw new ApiError(400, "bad_request", `"${name}" is not a name.`);
  return encodeURIComponent(name.toWellFormed());
}

export const sandboxPath = (name) => `${SANDBOXES}/${segment(name)}`;
export const sandboxExtras = (name) => `${EXTRAS}/sandboxes/${segment(name)}`;
export const sessionPath = (id) => `${SANDBOXES}/sessions/${segment(id)}`;
export const sessionExtras = (id) => `${EXTRAS}/sessions/${segment(id)}`;
export const drivePath = (name) => `${SANDBOXES}/drives/${segment(name)}`;
export const driveExtras = (name) => `${EXTRAS}/drives/${segment(name)}`;

export async function request(method, path, options) {
  const used = secret();
  try {
    return await send(used, method, path, options);
  } catch (error) {
    if (error.status === 401) noteRefusal(used);
    throw error;
  }
}

const call = async (method, path, options) => (await request(method, path, options)).json();
export const get = (path, query, signal) => call("GET", path, { query, signal });
export const post = (path, body = {}, query, signal) => call("POST", path, { body, query, signal });
export const patch = (path, body) => call("PATCH", path, { body });
export const remove = (path, query) => call("DELETE", path, { query });

async function* chunks(stream) {
  const reader = stream.getReader();
  try {
    for (let next; !(next = await reader.read()).done; ) yield next.value;
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** The records of an ndjson stream, as they come. */
export async function* records(path, options) {
  const { body } = await request("GET", path, options);
  let unfinished = "";
  for await (const text of chunks(body.pipeThrough(new TextDecoderStream()))) {
    const lines = (unfinished + text).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line) yield JSON.parse(line);
  }
}

/** At most `limit` bytes of an answer, since a sandbox's file may have no end. */
export async function bytesOf(response, limit) {
  const parts = [];
  let size = 0;
  for await (const chunk of chunks(response.body)) {
    parts.push(chunk);
    if ((size += chunk.length) > limit) break;
  }
  return { blob: new Blob(parts).slice(0, limit, "application/octet-stream"), cut: size > limit };
}
