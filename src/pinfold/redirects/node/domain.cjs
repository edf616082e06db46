// Makes `domain(port)` answer with its route's URL, where the client spells out a vercel.run name.
//
// The class cannot be imported: there may be several copies, as ESM or CommonJS, or inside a
// bundle. But every copy's constructor assigns `this._client`, which an inherited setter sees. For
// any other object the assignment does what it would have done anyway.
"use strict";

const HIDDEN = { configurable: true, writable: true };

function correct(session) {
  const spelled = session.domain;
  function domain(port) {
    // Without a route, the client's own method throws its own error.
    return (
      this.routes.find((route) => route.port === Number(port))?.url ?? spelled.call(this, port)
    );
  }
  Reflect.defineProperty(session, "domain", { ...HIDDEN, value: domain });
}

Reflect.defineProperty(Object.prototype, "_client", {
  configurable: true,
  set(value) {
    Reflect.defineProperty(this, "_client", { ...HIDDEN, enumerable: true, value });
    const method = inheritedMethod(this, "domain");
    if (method && String(method).includes(".vercel.run")) correct(this);
  },
});

/** Runs no getter: the object is still being built. */
function inheritedMethod(object, name) {
  for (let owner = object; (owner = Object.getPrototypeOf(owner));) {
    const found = Object.getOwnPropertyDescriptor(owner, name);
    if (found) return typeof found.value === "function" ? found.value : undefined;
  }
}
