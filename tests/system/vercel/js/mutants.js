// Calls a mutated copy of the clients with every mix of the changes that a later one might bring.
// `test_later_clients.py` makes the copy, which asks `globalThis.later` how to send each request.
import { AsyncLocalStorage } from "node:async_hooks";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import http from "node:http";
import http2 from "node:http2";
import https from "node:https";
import { text } from "node:stream/consumers";
import tls from "node:tls";
import { Drive, Sandbox } from "@vercel/sandbox";
import * as undici from "undici";

const withNode = (library, protocol) => async (url, options) => {
  const request = library.request(url.replace("https:", protocol), { ...options, agent: false });
  const [response] = await once(request.end(options.body), "response");
  return new Response(await text(response), { status: response.statusCode });
};

const LIBRARIES = {
  global: (url, options) => fetch(url, options),
  undici: (url, options) => undici.fetch(url, options),
  https: withNode(https, "https:"),
  http: withNode(http, "http:"),
  async http2(url, { method, headers, body }) {
    const { hostname, pathname, search } = new URL(url);
    const session = http2.connect(`https://${hostname}:9443`).on("error", () => {});
    try {
      const stream = session.request({ ":method": method, ":path": pathname + search, ...headers });
      return new Response(await text(stream.end(body)));
    } finally {
      session.close();
    }
  },
  async socket(url, { method, headers, body = "" }) {
    const { host, pathname, search } = new URL(url);
    const all = { host, connection: "close", "content-length": body.length, ...headers };
    const lines = Object.entries(all).map(([name, value]) => `${name}: ${value}\r\n`);
    const socket = tls.connect(443, host, { servername: host });
    socket.write(`${method} ${pathname}${search} HTTP/1.1\r\n${lines.join("")}\r\n${body}`);
    let answer = "";
    for await (const piece of socket) if (/\}(\r\n0\r\n\r\n)?$/.test((answer += piece))) break;
    return new Response(/\{.*\}/.exec(answer)[0], { status: Number(answer.split(" ")[1]) });
  },
};
const PATHS = { same: (path) => path, moved: (path) => path.replace(/^\/v\d\/\w+/, "/v9/things") };
const AUTHS = {
  bearer: (token) => ({ authorization: `Bearer ${token}` }),
  basic: (token) => ({ "x-login": `Basic ${btoa(`client:${token}`)}` }),
};
const scope = { teamId: "team", projectId: "" };
const CREDENTIALS = {
  placeholder: {},
  pinfold: { ...scope, token: process.env.PINFOLD_TOKEN },
  real: { ...scope, token: "real-token" },
};

const mutation = new AsyncLocalStorage();
globalThis.later = (url, { method, headers: { Authorization, ...headers }, body }) => {
  const { host, path, library, auth } = mutation.getStore();
  const { pathname, search } = new URL(url);
  Object.assign(headers, AUTHS[auth](Authorization.slice("Bearer ".length)));
  const address = `https://${host}${PATHS[path](pathname.replace(/^\/api/, ""))}${search}`;
  return LIBRARIES[library](address, { method, headers, body });
};

const choices = {
  host: process.env.HOSTS.split(" "),
  path: Object.keys(PATHS),
  library: Object.keys(LIBRARIES),
  auth: Object.keys(AUTHS),
  credentials: process.env.CREDENTIALS?.split(" ") ?? Object.keys(CREDENTIALS),
  call: ["sandbox", "drive"],
};
const mixes = Object.entries(choices).reduce(
  (made, [name, values]) =>
    made.flatMap((mix) => values.map((value) => ({ ...mix, [name]: value }))),
  [{}],
);
const outcomes = [];
for (const mix of mixes) {
  const given = CREDENTIALS[mix.credentials];
  const call = () =>
    mix.call === "drive" ? Drive.getOrCreate({ name: "mutant", ...given }) : Sandbox.list(given);
  const error = await mutation.run(mix, call).then(
    () => null,
    (error) => `${error.message} ${error.cause?.message}`,
  );
  outcomes.push({ ...mix, error });
}
writeFileSync(process.env.REPORT, JSON.stringify({ outcomes }));
process.exit(0);
