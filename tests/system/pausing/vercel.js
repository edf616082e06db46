// Vercel's client has no word for a pause, so it sees a stopped sandbox, and resumes that.
import { Sandbox } from "@vercel/sandbox";

const [name, commandId] = process.argv.slice(2);
const sandbox = await Sandbox.get({ name, resume: false });
console.log(sandbox.status);
await sandbox.runCommand("sh", ["-c", "echo go > /tmp/gate"]);
const done = await (await sandbox.getCommand(commandId)).wait();
console.log(sandbox.status, done.exitCode, await done.stdout());
