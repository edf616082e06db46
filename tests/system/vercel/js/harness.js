// Runs many cases in one process, and reports each of them to pytest.
import { writeFileSync } from "node:fs";

const cases = new Map();
export const used = new Set();
export const test = (name, body) => cases.set(name, body);

export async function runCases(surface = []) {
  const results = {};
  for (const [name, body] of cases) {
    results[name] = await body().then(
      () => null,
      (error) => String(error?.stack ?? error),
    );
  }
  writeFileSync(process.env.REPORT, JSON.stringify({ cases: results, surface, used: [...used] }));
  process.exit(0);
}

/** A function that makes its value on the first call. */
export function once(make) {
  let made;
  return () => (made ??= make());
}

/** The output of a script that must succeed. */
export async function sh(runner, script, options) {
  const done = await runner.runCommand({ cmd: "sh", args: ["-c", script], ...options });
  if (done.exitCode !== 0) throw new Error(`${script}: ${await done.output()}`);
  return (await done.stdout()).trim();
}

/** Past the empty lines that keep a silent stream open. */
export async function firstOutput(command) {
  for await (const line of command.logs()) if (line.data) return;
}

export const refusal = (status, code) => (error) =>
  error.response?.status === status && (!code || error.json.error.code === code);
