// An agent of the OpenAI Agents SDK, working in a sandbox through that SDK's Vercel client.
//
//     eval "$(pinfold env)" && OPENAI_API_KEY=... node agent.js "Total the orders"
import { run } from "@openai/agents";
import { Manifest, SandboxAgent, shell } from "@openai/agents/sandbox";
import { VercelSandboxClient } from "@openai/agents-extensions/sandbox/vercel";

const agent = new SandboxAgent({
  name: "Analyst",
  instructions: "Answer from the files in the workspace.",
  capabilities: [shell()],
  defaultManifest: new Manifest({
    entries: { "orders.csv": { type: "file", content: "tea,3\ncake,4\njam,5\n" } },
  }),
});

const client = new VercelSandboxClient({ networkPolicy: "deny-all" });
const result = await run(agent, process.argv[2], { sandbox: { client } });
console.log(result.finalOutput);
