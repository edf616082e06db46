"use client";
import { useEffect, useState } from "react";
import { text } from "./text";

export default function Counter() {
  const [count, setCount] = useState(null);
  useEffect(() => setCount((old) => old ?? 0), []);
  return <button onClick={() => setCount(count + 1)}>{text} {count}</button>;
}
