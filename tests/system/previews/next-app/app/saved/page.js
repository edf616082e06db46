import { cookies } from "next/headers";

export default async function Saved() {
  return <h1>Saved {(await cookies()).get("name")?.value}</h1>;
}
