import { text } from "./text.js";

const show = () => (document.querySelector("h1").textContent = text);
show();
import.meta.webpackHot.accept("./text.js", show);
