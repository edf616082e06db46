// Keeps pages current: they load again on the server's events, and by the clock where it has none.

import { EXTRAS, get, records } from "./api.js";
import { shared, useEffect, useRef, useState } from "./html.js";
import { now } from "./http.js";
import { scope } from "./login.js";

const RETRY_MS = 2000;
const EVENT_GAP_MS = 500;
const loaders = new Set();
const reachable = shared(true);

export const useReachable = reachable.use;
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Has everything on the page load again. */
export function refresh() {
  for (const load of loaders) load();
}

/** Returns what stops it. A hidden tab lets go, as a browser has only six connections to a host. */
export function followEvents() {
  let following, pending;
  const refreshSoon = () => {
    pending ??= setTimeout(() => {
      pending = undefined;
      refresh();
    }, EVENT_GAP_MS);
  };
  async function listen(signal) {
    let first = true; // Whatever happened before the stream opened has been missed.
    for await (const event of records(`${EXTRAS}/events`, { signal })) {
      if (first) reachable.set(true);
      if (first || event.type) refreshSoon();
      first = false;
    }
  }
  // A user's token has no events, and asking for them would fill the audit log with refusals.
  async function poll(signal) {
    await get(`${EXTRAS}/whoami`, {}, signal);
    reachable.set(true);
  }
  async function follow(signal) {
    while (!signal.aborted) {
      try {
        await (scope().seesSandbox ? listen(signal) : poll(signal));
      } catch (error) {
        if (!signal.aborted) reachable.set(error.status >= 400 && error.status < 500);
      }
      await pause(RETRY_MS);
      if (!signal.aborted) refreshSoon();
    }
  }
  function adjust() {
    following?.abort();
    if (!document.hidden) follow((following = new AbortController()).signal);
  }
  adjust();
  document.addEventListener("visibilitychange", adjust);
  return () => {
    document.removeEventListener("visibilitychange", adjust);
    following?.abort();
  };
}

/**
 * `{data, error, reload}` of `fetcher`, which starts afresh when `inputs` change. It runs again on
 * each `refresh` unless it is `still`, and `every` so many milliseconds. One that a sandbox could
 * leave unanswered must use the signal that it is given, or it would keep one of the six connections.
 */
export function useLive(fetcher, inputs, { every, still } = {}) {
  const key = JSON.stringify(inputs);
  const [result, setResult] = useState({});
  const reload = useRef();
  useEffect(() => {
    const wanted = new AbortController();
    let ended, busy, again;
    async function load() {
      again = true;
      if (busy) return;
      for (busy = true; again && !ended; ) {
        again = false;
        try {
          const data = await fetcher(wanted.signal);
          if (!ended) setResult({ key, data });
        } catch (error) {
          // What is on the page stays through a restart of the server.
          const kept = (last) => (last.key === key && last.data && passes(error) ? last : null);
          if (!ended) setResult((last) => kept(last) ?? { key, error });
        }
      }
      busy = false;
    }
    reload.current = load;
    load();
    if (!still) loaders.add(load);
    const timer = every && setInterval(() => document.hidden || load(), every);
    return () => {
      ended = true;
      wanted.abort();
      loaders.delete(load);
      clearInterval(timer);
    };
  }, [key]);
  return { ...(result.key === key && result), reload: () => reload.current?.() };
}

const passes = (error) => [0, 502, 503, 504].includes(error.status);

const clock = shared(0);
setInterval(() => document.hidden || clock.set(clock.get() + 1), 1000);

/** The server's time. Its caller is drawn again each second. */
export function useNow() {
  clock.use();
  return now();
}
