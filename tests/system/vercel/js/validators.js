// Prints the names in each object that the clients' validators describe.
import { createRequire } from "node:module";

const require = createRequire(import.meta.url);
const validatorsOf = (name, file) =>
  require(
    require.resolve(`${name}/package.json`).replace("package.json", `dist/api-client/${file}`),
  );
const all = {
  ...validatorsOf("@vercel/drives", "validators.js"),
  ...validatorsOf("@vercel/sandbox", "validators.cjs"),
};
const objects = { ...all, Route: all.SandboxRoute };
objects.Mount = all.Sandbox.shape.mounts.unwrap().valueType.in;
const named = Object.entries(objects).filter(([, validator]) => validator.shape);
console.log(
  JSON.stringify(Object.fromEntries(named.map(([name, { shape }]) => [name, Object.keys(shape)]))),
);
