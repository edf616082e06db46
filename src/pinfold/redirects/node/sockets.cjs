// Looks at each request where it meets its socket, which no HTTP library or bundler can go round.
// A connection to Vercel's API goes through `junction.cjs`. On any other, a request that must not
// leave fails before its first byte is written.
"use strict";

const { channel } = require("diagnostics_channel");
const http2 = require("http2");
const net = require("net");
const tls = require("tls");

const METHOD = /^[A-Z]{3,7} [^ ]/;
const HEAD = /^[A-Z]+ (?:https?:\/\/[^/ ]*)?(\S*) HTTP\/1\.[01]\r\n([^]*?)(?:\r\n\r\n|$)/;

/** The check on the bytes of each socket or HTTP/2 stream that leads to Vercel. */
const watchers = new WeakMap();
// Held, because Node collects a channel that nothing refers to.
const undiciRequests = channel("undici:request:create");
let isOpeningHttp2 = false;
let loaded;

const marks = () => (loaded ??= require("./marks.cjs"));
const textOf = (data, end) =>
  typeof data === "string" ? data.slice(0, end) : data.toString("latin1", 0, end);

/** The request that these bytes begin, if they begin one. */
function requestIn(data) {
  const [, path, headers] = (METHOD.test(textOf(data, 9)) && HEAD.exec(textOf(data))) || [];
  return path && { path, headers, host: /^host: *(\S+)/im.exec(headers)?.[1] };
}

function watch(stream, host) {
  if (!watchers.has(stream) && marks().isVercel(host)) {
    watchers.set(stream, marks().bodyWatcher(host));
  }
}

const refusalOfBody = (stream, data) => watchers.get(stream)?.(textOf(data));

function refusalOfBytes(socket, data) {
  const request = requestIn(data);
  // A pipe has no address, and a program may well print a request.
  if (request?.host && (socket.connecting || socket.encrypted || socket.remoteAddress)) {
    watch(socket, request.host);
    const refused = marks().refusal(request.host, request.path, request.headers);
    if (refused) return refused;
  }
  return refusalOfBody(socket, data);
}

function guardWrites(owner, refusalOf) {
  const { _write: write, _writev: writeMany } = owner;
  owner._write = function (data, encoding, done) {
    const refused = refusalOf(this, data);
    return refused ? done(refused) : write.call(this, data, encoding, done);
  };
  if (!writeMany) return;
  owner._writev = function (pieces, done) {
    const refused = pieces.reduce((found, { chunk }) => found ?? refusalOf(this, chunk), undefined);
    return refused ? done(refused) : writeMany.call(this, pieces, done);
  };
}

function replace(owner, name, replacement) {
  owner[name] = Object.defineProperties(replacement, Object.getOwnPropertyDescriptors(owner[name]));
}

function interceptTls(fetch) {
  const { connect } = tls;
  replace(tls, "connect", function (...given) {
    const [port, host] = given;
    const options = Object.assign(
      typeof port === "object" ? {} : { port, ...(typeof host === "string" && { host }) },
      ...given.filter((each) => typeof each === "object"),
    );
    const name = options.servername || options.host || "";
    const takesHttp1 = !isOpeningHttp2 && (options.ALPNProtocols?.includes?.("http/1.1") ?? true);
    if (!(/vercel/i.test(name) && marks().isApi(name) && takesHttp1)) {
      return Reflect.apply(connect, this, given);
    }
    const { Junction } = require("./junction.cjs");
    const dial = () => connect({ ...options, ALPNProtocols: ["http/1.1"] });
    const junction = new Junction(name, options, { dial, fetch });
    if (typeof given.at(-1) === "function") junction.once("secureConnect", given.at(-1));
    return junction;
  });
}

/** HTTP/2 is written by native code, so it is checked a step earlier. */
function guardHttp2() {
  const { connect } = http2;
  replace(http2, "connect", function (authority, ...rest) {
    let session;
    isOpeningHttp2 = true;
    try {
      session = connect.call(this, authority, ...rest);
    } finally {
      isOpeningHttp2 = false;
    }
    const { request } = session;
    const host = typeof authority === "string" ? new URL(authority).host : authority.hostname;
    session.request = function (headers = {}, options) {
      // They may be an object, or a flat list of names and values.
      const flat = Array.isArray(headers) ? headers : Object.entries(headers).flat();
      const lines = flat.map((each, index) => (index % 2 ? `${each}\n` : `${each}: `)).join("");
      const refused = marks().refusal(host, /^:path: (.*)/m.exec(lines)?.[1] ?? "/", lines);
      if (refused) throw refused;
      const stream = request.call(this, headers, options);
      watch(stream, host);
      if (watchers.has(stream)) guardWrites(stream, refusalOfBody);
      return stream;
    };
    return session;
  });
}

/** Every copy of undici gives an answer five minutes, and a command may take hours. */
function allowLongWait({ request }) {
  if (!/[?&]wait=true/.test(request.path)) return;
  if (marks().servedCall(new URL(request.origin).host, request.path)) request.headersTimeout = 0;
}

function install(fetch) {
  undiciRequests.subscribe(allowLongWait);
  guardWrites(net.Socket.prototype, refusalOfBytes);
  guardHttp2();
  // A Node without `fetch` is too old for any client, and the junction needs one.
  if (fetch) interceptTls(fetch);
}

module.exports = { install, requestIn };
