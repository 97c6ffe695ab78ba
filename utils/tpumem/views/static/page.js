// The viewer as a page of its own.

import { mount } from "./viewer.js";

const packed = document.getElementById("profile").textContent;
await mount(document.querySelector("main"), packed, true);
