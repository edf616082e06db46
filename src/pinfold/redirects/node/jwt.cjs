// Keeps a client from swapping a Pinfold JWT, given as its `token`, for VERCEL_OIDC_TOKEN. The
// redirect would replace that with PINFOLD_TOKEN, so a narrow token would turn into a wide one.
//
// The swap comes before the client's first request, so this cannot wait for one. As in `domain.cjs`,
// an inherited setter sees what every copy's constructor assigns, and changes nothing for others.
"use strict";

exports.install = () =>
  Reflect.defineProperty(Object.prototype, "isJwtToken", {
    configurable: true,
    set(value) {
      const ordinary = { configurable: true, enumerable: true };
      const token = Object.getOwnPropertyDescriptor(Object(this), "token")?.value;
      const isKept = typeof token === "string" && require("./marks.cjs").isPinfolds(token);
      const kept = { get: () => false, set() {} };
      const property = isKept ? kept : { writable: true, value };
      Reflect.defineProperty(Object(this), "isJwtToken", { ...ordinary, ...property });
    },
  });
