// An AI SDK tool loop. Each step gets a new sandbox, and a drive carries files from one to the next.
//
//     eval "$(pinfold env)" && node tool-loop.js PROVIDER/MODEL "Save the primes below 100, then sum them"
import { Drive, Sandbox } from "@vercel/sandbox";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const [model, prompt] = process.argv.slice(2);
const drive = await Drive.getOrCreate({ name: `tool-loop-${Date.now()}` });

async function runStep({ script }) {
  const sandbox = await Sandbox.create({
    mounts: { "/work": drive },
    networkPolicy: "deny-all",
    persistent: false,
  });
  try {
    const args = ["-c", script];
    const done = await sandbox.runCommand({ cmd: "bash", args, cwd: "/work", timeoutMs: 60_000 });
    return { exitCode: done.exitCode, output: (await done.output()).slice(-10_000) };
  } finally {
    await sandbox.stop(); // Commits the drive.
    await sandbox.delete();
  }
}

// A drive has one writer, so calls that the model makes together take turns.
let last = Promise.resolve();
const bash = tool({
  description: "Run a script in a new sandbox. Only files in /work, where it starts, are kept.",
  inputSchema: z.object({ script: z.string() }),
  execute: (input) => (last = last.catch(() => {}).then(() => runStep(input))),
});

try {
  const { text } = await generateText({
    model,
    prompt,
    tools: { bash },
    stopWhen: stepCountIs(12),
  });
  console.log(text);
} finally {
  await drive.delete();
}
