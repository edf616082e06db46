// A coder and a reviewer share one sandbox as two Linux users, through Vercel's JS client.
//
//     eval "$(pinfold env)" && node coder-and-reviewer.js
import { Sandbox } from "@vercel/sandbox";

const sandbox = await Sandbox.create({ persistent: false });
try {
  const coder = await sandbox.createUser("coder");
  const reviewer = await sandbox.createUser("reviewer");
  const { sharedDir } = await sandbox.createGroup("project");
  await coder.addToGroup("project");
  await reviewer.addToGroup("project");

  async function step(user, title, script) {
    const done = await user.runCommand({ cmd: "sh", args: ["-c", script], cwd: sharedDir });
    console.log(`${user.username} ${title}: ${done.exitCode === 0 ? "ok" : "failed"}`);
  }

  const draft = "exports.add = (a, b) => a - b;\n";
  const check = `require("assert").equal(require("${sharedDir}/add.js").add(2, 3), 5);\n`;
  await coder.writeFiles([{ path: "add.js", content: Buffer.from(draft) }]);
  await reviewer.writeFiles([{ path: "check.js", content: Buffer.from(check) }]);

  await step(coder, "shares a draft", "cp ~/add.js .");
  await step(reviewer, "checks it", "node ~/check.js");
  await step(reviewer, "leaves a note", "echo 'add subtracts' > REVIEW");
  await step(coder, "peeks at the check", `cat ${reviewer.homeDir}/check.js`);
  await step(coder, "tries sudo", "sudo -n true");
  await step(coder, "follows the note", "grep subtracts REVIEW && sed -i 's/a - b/a + b/' add.js");
  await step(reviewer, "checks it again", "node ~/check.js");
} finally {
  await sandbox.delete();
}
