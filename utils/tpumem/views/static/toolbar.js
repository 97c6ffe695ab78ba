// The legend, the menus and the buttons under the charts.

import { swatch } from "./colours.js";
import { HBM, spaceName } from "./data.js";
import { button, html } from "./dom.js";
import { isFar } from "./frame.js";

const UNLISTED_COLOUR = "#8d97a546";

export function toolbar(state, charts) {
  const active = () => charts[state.side];
  const change = ({ target }) => state.set({ toScale: target.checked });
  const scale = html("label", {}, html("input", { type: "checkbox", change }), "Capacity to scale");
  const spaces = [...new Set(state.profiles.flatMap((profile) => profile.spaces))];
  const schemes = Object.keys(state.schemes);
  const moves = state.profiles.some((profile) => profile.hasCurve) && [
    button("Peak", "Go to the peak", () => active().goToPeak()),
    button("+", "Zoom in", () => active().zoom(2)),
    button("−", "Zoom out", () => active().zoom(0.5)),
    button("All", "Show all positions", () => charts.forEach((c) => c.show(0, c.profile.length))),
  ];
  return html(
    "div",
    { class: "tm-bar tm-tools" },
    legend(state),
    html(
      "div",
      {},
      isFar(state) && scale,
      schemes.length > 1 && menu(state, "scheme", "Colour", schemes, (name) => `Colour by ${name}`),
      spaces.length > 1 && menu(state, "space", "Memory space", spaces, spaceName),
      moves,
    ),
  );
}

function legend(state) {
  const node = html("div", { class: "tm-legend" });
  const item = (colour, text) => html("span", {}, swatch(colour), text);
  const draw = () => {
    const { entries, of } = state.schemes[state.scheme];
    const stacks = state.profiles.map((profile) => profile.stack(state.space));
    const used = new Set(stacks.flatMap((stack) => stack.buffers.map(of)));
    const shown = entries.filter((entry) => used.has(entry));
    node.replaceChildren(...shown.map(({ shades, text }) => item(shades[0], text)));
    if (state.space === HBM && stacks.some((stack) => stack.hasUnlisted)) {
      node.append(item(UNLISTED_COLOUR, "not listed in the source"));
    }
  };
  state.watch(["scheme", "space"], draw);
  draw();
  return node;
}

/** A menu that sets the state's `field` to one of `values`, and follows it. */
function menu(state, field, title, values, nameOf) {
  const change = () => state.set({ [field]: values[node.selectedIndex] });
  const options = values.map((value) => html("option", { value }, nameOf(value)));
  const node = html("select", { "aria-label": title, change }, options);
  const follow = () => (node.value = state[field]);
  state.watch([field], follow);
  follow();
  return node;
}
