// Vercel's client has no word for an engine, so the project decides.
import { Sandbox } from "@vercel/sandbox";

const sandbox = await Sandbox.create({ image: "tiny", resources: { vcpus: 1 } });
await sandbox.writeFiles([{ path: "note", content: Buffer.from("kept\n") }]);
await sandbox.stop();
const done = await sandbox.runCommand("sh", ["-c", "uname -r; cat note"]);
process.stdout.write(await done.stdout());
await sandbox.delete();
