// Picks the page that the address names.

import { html, render, useEffect } from "./lib/html.js";
import { followEvents } from "./lib/live.js";
import { adopt, signInFromLink, useLogin } from "./lib/login.js";
import { useRoute } from "./lib/route.js";
import { Audit } from "./pages/audit.js";
import { Drive } from "./pages/drive.js";
import { Drives } from "./pages/drives.js";
import { Sandbox } from "./pages/sandbox.js";
import { Sandboxes } from "./pages/sandboxes.js";
import { SignIn } from "./pages/sign_in.js";
import { Snapshots } from "./pages/snapshots.js";
import { Tokens } from "./pages/tokens.js";
import { notify } from "./parts/action.js";
import { Empty, Heading } from "./parts/bits.js";
import { ask } from "./parts/dialog.js";
import { Frame } from "./parts/frame.js";

const LISTS = new Map([
  ["sandboxes", Sandboxes],
  ["drives", Drives],
  ["snapshots", Snapshots],
  ["tokens", Tokens],
  ["audit", Audit],
]);
const ITEMS = new Map([["sandboxes", Sandbox], ["drives", Drive]]);

function NoPage() {
  return html`<${Heading} title="No such page" />
    <${Empty}>This address names nothing. <a href="#/">Go to the start</a>.<//>`;
}

const askToSwitch = (offered) =>
  ask({
    title: `Switch to the project ${offered.token.project}?`,
    text: "This link signs you in with another token. If it is someone else's, they see all that you then type or upload.",
    verb: "Switch",
    run: () => adopt(offered),
  });

function SignedIn({ token, offered, problem }) {
  useEffect(followEvents, []);
  useEffect(() => {
    if (offered) askToSwitch(offered);
    if (problem) notify(problem, { failed: true });
  }, [offered, problem]);
  const [section = "sandboxes", named, ...rest] = useRoute();
  // A sandbox's token can list nothing, so its home is that sandbox.
  const name = named ?? (section === "sandboxes" ? token.sandbox : undefined);
  const Page = (name ? ITEMS : LISTS).get(section) ?? NoPage;
  return html`<${Frame} section=${section}><${Page} key=${name} name=${name} rest=${rest} /><//>`;
}

function App() {
  const { login, offered, problem } = useLogin();
  return login
    ? html`<${SignedIn} key=${login.token.id} token=${login.token} offered=${offered} problem=${problem} />`
    : html`<${SignIn} problem=${problem} />`;
}

addEventListener("hashchange", signInFromLink);
await signInFromLink();
render(html`<${App} />`, document.getElementById("app"));
