// Turns a call meant for Vercel into one for the server of PINFOLD_URL.
"use strict";

require("./domain.cjs");
const { isPinfolds } = require("./marks.cjs");

const SCOPE = ["teamId", "projectId", "project"];
const CREDENTIAL = /auth|bypass|cookie|credential|dpop|key|secret|signature|token/;

let healthProbe;

function server() {
  const { PINFOLD_URL: url, PINFOLD_TOKEN: token } = process.env;
  if (!url || !token) {
    throw new Error('PINFOLD_URL or PINFOLD_TOKEN is unset. Run: eval "$(pinfold env)"');
  }
  return { origin: new URL(url).origin, token };
}

/** Leaves one credential: a Pinfold token of the program's, which may be narrower, or the shell's. */
function authorize(headers, token) {
  const given = [...headers.values()].flatMap((value) => value.split(" ")).find(isPinfolds);
  for (const name of [...headers.keys()].filter((each) => CREDENTIAL.test(each))) headers.delete(name);
  headers.set("authorization", `Bearer ${given ?? token}`);
}

function withoutProject(body) {
  if (typeof body !== "string" || !body.includes('"projectId"')) return body;
  return JSON.stringify({ ...JSON.parse(body), projectId: undefined });
}

/** A wrapper of `fetch` may have packed the options into a Request. */
async function optionsOf(input, init) {
  if (!(input instanceof Request)) return { ...init };
  const request = new Request(input, init);
  const { method, headers } = request;
  // The copy's signal stops following the original once the copy is collected.
  const signal = init?.signal ?? input.signal;
  const isJson = headers.get("content-type")?.startsWith("application/json");
  const body = request.body && (await (isJson ? request.text() : request.arrayBuffer()));
  return { ...init, method, headers, signal, body };
}

async function send(fetch, call, input, init) {
  const { origin, token } = server();
  const options = await optionsOf(input, init);
  const headers = new Headers(options.headers);
  authorize(headers, token);
  headers.delete("content-length");

  // A call that names no project acts on its token's.
  const url = new URL(origin + call);
  for (const name of SCOPE) url.searchParams.delete(name);
  const isArchive = headers.get("content-type") === "application/gzip";
  const body = isArchive ? options.body : withoutProject(options.body);
  if (url.pathname.endsWith("/interactive")) healthProbe = `https://${url.hostname}/health`;

  const isWait = options.method === "GET" && url.searchParams.get("wait") === "true";
  const forward = (to, content) =>
    fetch(to.href, { ...options, headers, body: content, redirect: "error" }).catch((error) => {
      // `fetch` gives an answer five minutes, and a command may take hours.
      if (isWait && error.cause?.code === "UND_ERR_HEADERS_TIMEOUT") return forward(to);
      if (error.message === "fetch failed") error.message += ` to reach Pinfold at ${origin}`;
      throw error;
    });
  return call.startsWith("/v1/sandboxes")
    ? require("./v1.cjs").translate(forward, url, options.method ?? "GET", body)
    : forward(url, body);
}

// Before it opens a terminal the CLI probes the host, always on port 443.
const isHealthProbe = (address) => address === healthProbe;
const health = (fetch) => fetch(`${server().origin}/health`);

module.exports = { send, isHealthProbe, health };
