// Puts the parts together. The notebook widget and the HTML file both call `mount`.

import { ROLES, roleOf } from "./bands.js";
import { card } from "./card.js";
import { changeLists } from "./changes.js";
import { Chart } from "./chart.js";
import { HBM, spaceName, unpack } from "./data.js";
import { button, html } from "./dom.js";
import { isFar } from "./frame.js";
import { State } from "./state.js";
import { Table, swatch } from "./table.js";

export async function mount(parent, packed) {
  const { profiles, space, changes } = await unpack(packed);
  const state = new State(profiles, space);
  const charts = profiles.map((profile) => new Chart(state, profile));
  const notes = new Set(profiles.flatMap((profile) => profile.notes));
  parent.append(
    html(
      "div",
      // JupyterLab would take the arrow keys for itself.
      { class: "tm-viewer", "data-lm-suppress-shortcuts": "true" },
      html("div", { class: "tm-charts" }, charts.map(panel)),
      toolbar(state, charts),
      changes && changeLists(state, changes),
      html("div", { class: "tm-details" }, new Table(state).node, card(state)),
      [...notes].map((note) => html("div", { class: "tm-quiet" }, note)),
    ),
  );
  for (const chart of charts) chart.draw();
  return { state, dispose: () => charts.forEach((chart) => chart.resizes.disconnect()) };
}

function panel({ profile, node }) {
  const { headline, verdict, provenance, fits } = profile;
  const heading = html(
    "div",
    { class: "tm-heading" },
    html("b", {}, headline),
    verdict && html("span", { class: `tm-verdict ${fits ? "tm-fits" : "tm-over"}` }, verdict),
  );
  return html("section", {}, heading, html("div", { class: "tm-quiet" }, provenance), node);
}

function toolbar(state, charts) {
  const active = () => charts[state.side];
  const roles = new Set(state.profiles.flatMap((profile) => profile.buffers.map(roleOf)));
  const legend = Object.entries(ROLES)
    .filter(([role]) => roles.has(role))
    .map(([role, { text }]) => html("span", {}, swatch(role), text));
  if (state.profiles.some((profile) => profile.stack(HBM).hasUnlisted)) {
    legend.push(html("span", {}, swatch("unlisted"), "not listed in the source"));
  }
  const change = ({ target }) => state.set({ toScale: target.checked });
  const scale = html("label", {}, html("input", { type: "checkbox", change }), "Capacity to scale");
  const moves = state.profiles.some((profile) => profile.hasCurve) && [
    button("Peak", "Go to the peak", () => state.set({ position: state.stack.peakPosition })),
    button("+", "Zoom in", () => active().zoom(2)),
    button("−", "Zoom out", () => active().zoom(0.5)),
    button("All", "Show all positions", () => charts.forEach((c) => c.show(0, c.profile.length))),
  ];
  return html(
    "div",
    { class: "tm-bar tm-tools" },
    html("div", { class: "tm-legend" }, legend),
    html("div", {}, isFar(state) && scale, spaceMenu(state), moves),
  );
}

function spaceMenu(state) {
  const spaces = [...new Set(state.profiles.flatMap((profile) => profile.spaces))];
  const menu = html(
    "select",
    { "aria-label": "Memory space", change: () => state.set({ space: +menu.value }) },
    spaces.map((space) => html("option", { value: space }, spaceName(space))),
  );
  const follow = () => (menu.value = state.space);
  state.watch(["space"], follow);
  follow();
  return spaces.length > 1 && menu;
}
