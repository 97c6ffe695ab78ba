// The diagnosis and the breakdown, as `tpumem report` prints them.

import { roleShades, swatch } from "./colours.js";
import { html } from "./dom.js";
import { size } from "./units.js";

function disclosure(kind, title, isOpen, ...columns) {
  const summary = html("summary", {}, title);
  const body = html("div", { class: "tm-columns" }, columns);
  return html("details", { class: kind, open: isOpen && "" }, summary, body);
}

export function diagnosis({ findings, advice }, isOpen) {
  const list = (tag, sentences) => {
    return sentences.length > 0 && html(tag, {}, sentences.map((text) => html("li", {}, text)));
  };
  const title = advice.length ? "Why, and what to try" : "Why";
  return disclosure("tm-diagnosis", title, isOpen, list("ul", findings), list("ul", advice));
}

export function breakdown(profile, isOpen) {
  const { bytes, roles, modules, notes } = profile.breakdown;
  if (!Object.keys(roles).some((role) => role !== "unplaced")) return null;
  const byRole = Object.entries(roles).map(([role, held]) => {
    return shareRow([swatch(roleShades(role)[0]), role], { [role]: held }, bytes);
  });
  const hasModules = modules.some(({ name }) => name !== "(no module)");
  const noted = notes.map((note) => html("div", { class: "tm-quiet" }, note));
  return disclosure(
    "tm-breakdown",
    `${profile.title ? `${profile.title}: the` : "The"} peak by role and by module`,
    isOpen,
    html("section", { "aria-label": "By role" }, byRole, noted),
    hasModules && html("section", { "aria-label": "By module" }, moduleRows(modules, bytes, 0)),
  );
}

/** A name, its size, and a bar of the roles in it. */
function shareRow(name, roles, total, tag = "div") {
  const held = Object.values(roles).reduce((sum, bytes) => sum + bytes, 0);
  const pieces = Object.entries(roles).map(([role, bytes]) => {
    const style = `width:${(100 * bytes) / total}%; background:${roleShades(role)[0]}`;
    return html("span", { style, title: `${role}: ${size(bytes)}` });
  });
  return html(
    tag,
    { class: "tm-share" },
    html("span", { class: "tm-share-name" }, name),
    html("span", {}, size(held)),
    html("span", { class: "tm-share-bar" }, pieces),
  );
}

/** A module's children are built when it is first opened, since a model may have thousands. */
function moduleRows(modules, total, depth) {
  return modules.map(({ name, bytes, roles, children }) => {
    const label = html("span", { style: `padding-left:${depth * 14}px` }, name);
    if (!children.length) return shareRow(label, roles, total);
    const fill = () => {
      if (node.children.length === 1) node.append(...moduleRows(children, total, depth + 1));
    };
    const open = bytes > total / 3 && "";
    const node = html("details", { open, toggle: fill }, shareRow(label, roles, total, "summary"));
    if (node.open) fill();
    return node;
  });
}
