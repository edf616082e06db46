// Serves @vercel/sandbox 1.x, which @openai/agents-extensions requires, from today's routes.
// What it calls a sandbox is the one session of a sandbox that is not persistent.
"use strict";

const BASE = "/v2/sandboxes";
const MAX_PAGE = 100;

const asSandbox = (session) => ({ runtime: session.image, ...session });
const asSnapshot = (snapshot) => ({ ...snapshot, sourceSandboxId: snapshot.sourceSessionId });

const renamed = ({ session, command, snapshot, routes }) => ({
  sandbox: session && asSandbox(session),
  command: command && { ...command, sandboxId: command.sessionId },
  snapshot: snapshot && asSnapshot(snapshot),
  routes,
});

function asPolicy(policy) {
  if (policy?.mode !== "custom") return policy;
  const allow = Object.fromEntries((policy.allowedDomains ?? []).map((domain) => [domain, []]));
  for (const { domain, headers } of policy.injectionRules ?? []) {
    allow[domain] = [{ transform: [{ headers }] }];
  }
  return { allow, subnets: { allow: policy.allowedCIDRs, deny: policy.deniedCIDRs } };
}

function asCreation({ networkPolicy, ...rest }) {
  const runtime = rest.source?.type === "snapshot" ? undefined : "node24";
  return { runtime, ...rest, networkPolicy: asPolicy(networkPolicy), persistent: false };
}

/** Serves a list as this client pages it: by spans of time, newest first. */
async function list(forward, url, kind, name, present) {
  const bound = (key, otherwise) => Number(url.searchParams.get(key) ?? otherwise);
  const [limit, since, until] = [bound("limit", 20), bound("since", 0), bound("until", Infinity)];
  const page = new URL(`${BASE}/${kind}?limit=${MAX_PAGE}`, url);
  const found = [];
  while (found.length <= limit) {
    const response = await forward(page);
    if (!response.ok) return response;
    const { [kind]: items, pagination } = await response.json();
    found.push(...items.filter(({ createdAt }) => since <= createdAt && createdAt <= until));
    if (!pagination.next) break;
    page.searchParams.set("cursor", pagination.next);
  }
  const shown = found.slice(0, limit).map(present);
  const pagination = { count: shown.length, next: found[limit]?.createdAt ?? null, prev: null };
  return Response.json({ [name]: shown, pagination });
}

/** A waited command's stream, which for this client may hold nothing but its two records. */
async function* commandRecords(body) {
  let partial = "";
  for await (const chunk of body) {
    const lines = (partial + Buffer.from(chunk).toString("ascii")).split("\n");
    partial = lines.pop();
    for (const record of lines.map((line) => JSON.parse(line))) {
      if (record.command) yield Buffer.from(`${JSON.stringify(renamed(record))}\n`);
    }
  }
}

async function translate(forward, url, method, body) {
  const rest = url.pathname.slice("/v1/sandboxes".length);
  if (method === "GET" && !rest) return list(forward, url, "sessions", "sandboxes", asSandbox);
  if (rest === "/snapshots") return list(forward, url, "snapshots", "snapshots", asSnapshot);

  const ofSession = rest && !rest.startsWith("/snapshots/");
  const path = rest.replace(/^(\/[^/]+)(\/[^/]+\/kill)$/, "$1/cmd$2");
  url.pathname = BASE + (ofSession ? `/sessions${path}` : path);
  const convert = rest.endsWith("/network-policy") ? asPolicy : !rest && asCreation;
  const response = await forward(url, convert ? JSON.stringify(convert(JSON.parse(body))) : body);

  if (!response.ok || /\/(logs|fs\/read)$/.test(rest)) return response;
  return response.headers.get("content-type") === "application/x-ndjson"
    ? new Response(commandRecords(response.body), { headers: response.headers })
    : Response.json(renamed(await response.json()));
}

module.exports = { translate };
