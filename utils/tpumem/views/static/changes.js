// What went and what came between two profiles. A row pins its buffer.

import { html } from "./dom.js";
import { briefShape } from "./marks.js";
import { count, size } from "./units.js";

export function changeLists(state, changes) {
  const list = (title, side, sign, entries) => {
    const rows = entries.map(({ index, copies, bytes }) => {
      const buffer = state.profiles[side].buffers[index];
      const shape = `${copies > 1 ? `${copies} × ` : ""}${briefShape(buffer)}`;
      return html(
        "button",
        { type: "button", title: buffer.name, click: () => state.reveal(buffer) },
        html("b", {}, `${sign}${size(bytes)}`),
        html("span", { class: "tm-mono" }, shape),
        html("span", { class: "tm-quiet" }, buffer.source || buffer.name),
      );
    });
    const total = size(entries.reduce((sum, { bytes }) => sum + bytes, 0));
    const summary = html("span", { class: "tm-quiet" }, ` ${total} in ${count(rows.length, "row")}`);
    const body = html("div", {}, rows.length ? rows : "nothing");
    return html("section", { "aria-label": title }, html("b", {}, title), summary, body);
  };
  if (changes.unknown) return html("div", { class: "tm-quiet" }, changes.unknown);
  return html(
    "div",
    { class: "tm-changes" },
    list("Went from the peak", 0, "−", changes.went),
    list("Came to the peak", 1, "+", changes.came),
  );
}
