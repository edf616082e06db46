// Stands in for a TLS connection to Vercel's API, which one HTTP library may share between Sandbox
// calls and others. A Sandbox call goes to a server inside this process, which listens on no
// address and hands it to `redirect.cjs`. Any other request goes to Vercel, byte for byte, on a
// connection that is opened only then.
"use strict";

const { createServer } = require("http");
const { Duplex } = require("stream");
const { pipeline } = require("stream/promises");
const { servedCall } = require("./marks.cjs");
const { requestIn } = require("./sockets.cjs");

// They describe one connection, or a body as it was before `fetch` decoded it.
const NOT_PASSED_ON =
  /^(connection|keep-alive|host|expect|te|(content|transfer)-(length|encoding))$/;

const passedOn = (headers) => [...headers].filter(([name]) => !NOT_PASSED_ON.test(name));

async function serve(fetch, host, request, response) {
  const call = servedCall(host, request.url);
  if (!call) throw new Error("Pinfold's redirect cannot pipeline other calls with Sandbox calls.");
  const { method } = request;
  const left = new AbortController();
  response.on("close", () => left.abort());
  const whole = new Request(`https://${host}${request.url}`, {
    method,
    headers: passedOn(Object.entries(request.headers)),
    body: ["GET", "HEAD"].includes(method) ? undefined : request,
    duplex: "half",
  });
  const answer = await require("./redirect.cjs").send(fetch, call, whole, { signal: left.signal });
  response.writeHead(answer.status, passedOn(answer.headers).flat()).flushHeaders();
  await pipeline(answer.body ?? [], response, { end: false });
  response.end();
}

/** Two streams, each of which reads what the other writes. */
function pair() {
  const end = (index) => {
    const other = () => ends[1 - index];
    return new Duplex({
      read() {
        const { resumeWriting } = other();
        other().resumeWriting = undefined;
        resumeWriting?.();
      },
      write(data, _, done) {
        this.resumeWriting = done;
        other().push(data);
      },
      final: (done) => (other().push(null), done()),
      destroy: (error, done) => (other().destroy(), done(error)),
    });
  };
  const ends = [end(0), end(1)];
  return ends;
}

class Junction extends Duplex {
  connecting = true;
  encrypted = true;
  authorized = true;
  alpnProtocol = "http/1.1";
  #means;
  #tunnel;
  #pinfold;
  #vercel;
  #current;
  #isBetweenRequests = true;
  #isHeld = true;
  #idle;

  /** `means` has `dial`, which connects to Vercel, and `fetch`, which reaches Pinfold. */
  constructor(host, { socket: tunnel, timeout }, means) {
    super({ allowHalfOpen: false });
    this.servername = host;
    this.#means = means;
    this.#tunnel = tunnel?.on("error", (error) => this.destroy(error));
    this.setTimeout(timeout);
    setImmediate(() => {
      this.connecting = false;
      for (const event of ["connect", "ready", "secureConnect"]) if (!this.destroyed) this.emit(event);
    });
  }

  _write(data, _, done) {
    // Only between requests, so that no part of a body can pass for a Sandbox call.
    const request = this.#isBetweenRequests && requestIn(data);
    if (request || !this.#current) {
      const isOurs = request && servedCall(this.servername, request.path);
      this.#current = isOurs
        ? (this.#pinfold ??= this.#join(this.#openServer()))
        : (this.#vercel ??= this.#join(this.#means.dial()));
      this.#hold(this.#isHeld);
    }
    this.#isBetweenRequests = false;
    this.#idle?.refresh();
    this.#current.write(data, done);
  }

  _read() {
    this.#current?.resume();
  }

  _final(done) {
    if (this.#current) this.#current.end();
    else this.push(null);
    done();
  }

  _destroy(error, done) {
    clearTimeout(this.#idle);
    for (const each of [this.#pinfold, this.#vercel, this.#tunnel]) each?.destroy();
    done(error);
  }

  #openServer() {
    const [near, far] = pair();
    const server = createServer((request, response) =>
      serve(this.#means.fetch, this.servername, request, response).catch((error) =>
        this.destroy(error),
      ),
    );
    // The client closes an idle connection, so that no call is lost to a close from this side.
    server.keepAliveTimeout = 0;
    server.emit("connection", far);
    return near;
  }

  #join(branch) {
    const leave = (error) => {
      if (branch === this.#current) return error ? this.destroy(error) : this.push(null);
      if (branch === this.#vercel) this.#vercel = undefined;
      if (branch === this.#pinfold) this.#pinfold = undefined;
    };
    branch.on("data", (data) => {
      if (branch !== this.#current) return branch.destroy();
      if (/^HTTP\/1\.\d [2-5]/.test(data.toString("latin1", 0, 10))) this.#isBetweenRequests = true;
      this.#idle?.refresh();
      if (!this.push(data)) branch.pause();
    });
    return branch.on("error", leave).on("close", () => leave());
  }

  #hold(isHeld) {
    this.#isHeld = isHeld;
    (this.#vercel ?? this.#tunnel)?.[isHeld ? "ref" : "unref"]?.();
    return this;
  }

  ref() {
    return this.#hold(true);
  }

  unref() {
    return this.#hold(false);
  }

  setTimeout(milliseconds, listener) {
    clearTimeout(this.#idle);
    this.timeout = milliseconds;
    this.#idle = milliseconds ? setTimeout(() => this.emit("timeout"), milliseconds).unref() : null;
    if (listener) this[milliseconds ? "once" : "removeListener"]("timeout", listener);
    return this;
  }

  setKeepAlive() {
    return this;
  }

  setNoDelay() {
    return this;
  }

  destroySoon() {
    this.end(() => this.destroy());
  }
}

module.exports = { Junction };
