import { cookies } from "next/headers";
import { redirect } from "next/navigation";
import Counter from "./counter";

async function save(form) {
  "use server";
  (await cookies()).set("name", form.get("name"));
  redirect("/saved");
}

export default function Page() {
  return (
    <>
      <Counter />
      <form action={save}><input name="name" /></form>
    </>
  );
}
