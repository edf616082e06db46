// Headless Chromium inside a sandbox takes a screenshot of a dev server that runs beside it.
//
//     eval "$(pinfold env)" && node screenshot.js page.png
import { Sandbox } from "@vercel/sandbox";

const PAGE = `<!doctype html>
<body style="margin: 0; height: 100vh; display: grid; place-items: center; font: 32px sans-serif">
<h1></h1>
<script>
  document.body.style.background = "rgb(0, 128, 128)";
  document.querySelector("h1").textContent = "Served from " + location.host;
</script>`;
const SERVER = `require("http")
  .createServer((_, out) => out.setHeader("content-type", "text/html").end(fs.readFileSync("index.html")))
  .listen(3000, () => console.log("listening"));`;

const sandbox = await Sandbox.create({ persistent: false, timeout: 900_000 });

async function run(cmd, args, options) {
  const done = await sandbox.runCommand({ cmd, args, ...options });
  if (done.exitCode !== 0) throw new Error(`${cmd} failed:\n${await done.output()}`);
}

try {
  await run("apt-get", ["update"], { sudo: true });
  const packages = ["chromium", "fonts-dejavu-core"];
  await run("apt-get", ["install", "-y", "--no-install-recommends", ...packages], { sudo: true });
  await sandbox.update({ networkPolicy: "deny-all" });

  await sandbox.fs.writeFile("index.html", PAGE);
  const server = await sandbox.runCommand({ cmd: "node", args: ["-e", SERVER], detached: true });
  const logs = server.logs();
  await logs.next();
  await logs.return();

  // Chromium's own sandbox needs user namespaces, which a sandbox may not make.
  const options = ["--headless", "--no-sandbox", "--window-size=800,600", "--screenshot=page.png"];
  await run("chromium", [...options, "http://localhost:3000"], { timeoutMs: 120_000 });
  console.log(await sandbox.downloadFile({ path: "page.png" }, { path: process.argv[2] }));
} finally {
  await sandbox.delete();
}
