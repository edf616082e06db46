// The options that docs/vercel.md gives for a program that has no preload.
import { Sandbox } from "@vercel/sandbox";

const pinfold = {
  fetch: (url, init) => fetch(url.replace("https://vercel.com/api", process.env.PINFOLD_URL), init),
  token: process.env.PINFOLD_TOKEN,
  teamId: "pinfold",
  projectId: "",
};
const sandbox = await Sandbox.create({ ...pinfold });
console.log(await (await sandbox.runCommand("whoami")).stdout());
