// The buffers that are live at the chosen position.

import { roleOf } from "./bands.js";
import { button, html } from "./dom.js";
import { briefShape } from "./marks.js";
import { count, size } from "./units.js";

const PAGE = 25; // rows built at a time, however many buffers are live
const NAME_END = 18; // letters
const ORDERS = {
  Size: (buffer) => buffer.bytes,
  Padding: (buffer) => buffer.padding,
  Age: (buffer) => -buffer.start,
};

export function swatch(role) {
  return html("span", { class: `tm-swatch tm-${role}` });
}

/** A name that loses its middle where it does not fit: paths in a model differ at both ends. */
function shortening(name) {
  if (name.length <= 1.5 * NAME_END) return name;
  const start = html("span", { class: "tm-name-start" }, name.slice(0, -NAME_END));
  return [start, name.slice(-NAME_END)];
}

export class Table {
  order = "Size";
  direction = -1;
  rows = new Map();

  constructor(state) {
    this.state = state;
    this.title = html("div", { class: "tm-where", "aria-live": "polite" });
    this.body = html("tbody", { keydown: (event) => this.#key(event) });
    this.more = button("Show more", "Show more buffers", () => this.#extend());
    this.heads = Object.keys(ORDERS).map((order) =>
      html("th", {}, button(order, `Sort by ${order.toLowerCase()}`, () => this.#sort(order))),
    );
    const head = html("tr", {}, html("th", {}, "Buffer"), html("th", {}, "Shape"), this.heads);
    const table = html("table", {}, html("thead", {}, head), this.body);
    const scroll = () => this.#isNearEnd() && this.#extend();
    this.scroller = html("div", { class: "tm-scroll", scroll }, table, this.more);
    const search = html("input", {
      type: "search",
      placeholder: "Search",
      title: "Search names, shapes, ops, scopes and source lines",
      "aria-label": "Search the buffers",
      input: () => state.set({ search: search.value.trim().toLowerCase() }),
    });
    const bar = html("div", { class: "tm-bar" }, this.title, search);
    this.node = html("section", { class: "tm-table" }, bar, this.scroller);
    state.watch(["side", "position", "space", "search"], () => this.#list());
    state.watch(["pinned"], () => this.#markPinned());
    this.#list();
  }

  #sort(order) {
    this.direction = order === this.order ? -this.direction : -1;
    this.order = order;
    this.#list();
  }

  #list() {
    const { state, direction } = this;
    const key = ORDERS[this.order];
    const live = state.stack.liveAt(state.position);
    this.listed = live.filter((buffer) => state.matches(buffer));
    this.listed.sort((a, b) => direction * (key(a) - key(b)) || b.bytes - a.bytes);
    this.#describe(live);
    for (const head of this.heads) {
      const sorted = direction < 0 ? "descending" : "ascending";
      head.setAttribute("aria-sort", head.textContent === this.order ? sorted : "none");
    }
    this.rows.clear();
    this.body.replaceChildren();
    this.scroller.scrollTop = 0;
    this.#extend();
  }

  #describe(live) {
    const { profile, position, search } = this.state;
    const total = size(this.listed.reduce((sum, buffer) => sum + buffer.bytes, 0));
    const some = search ? `${count(this.listed.length)} of ` : "";
    const place = profile.hasCurve ? `at position ${position}` : "listed";
    this.title.replaceChildren(
      html("b", {}, `${profile.title ? `${profile.title}: ` : ""}${total} ${place}`),
      html("span", {}, ` in ${some}${count(live.length, "buffer")}`),
      html("span", { class: "tm-mono" }, profile.ops[position] && ` · ${profile.ops[position]}`),
    );
  }

  #isNearEnd() {
    const { scrollTop, clientHeight, scrollHeight } = this.scroller;
    return scrollTop + 2 * clientHeight > scrollHeight;
  }

  #extend() {
    for (const buffer of this.listed.slice(this.rows.size, this.rows.size + PAGE)) {
      this.rows.set(buffer, this.body.appendChild(this.#row(buffer)));
    }
    this.more.hidden = this.rows.size === this.listed.length;
    this.#markPinned();
  }

  #row(buffer) {
    const { state } = this;
    const cell = (text, kind, title) => html("td", { class: kind, title }, text);
    const age = state.profile.hasCurve ? count(state.position - buffer.start) : "–";
    return html(
      "tr",
      { click: () => state.set({ pinned: buffer }) },
      html("td", { title: buffer.name }, swatch(roleOf(buffer)), shortening(buffer.name)),
      cell(briefShape(buffer), "tm-mono", buffer.shape),
      cell(size(buffer.bytes)),
      cell(buffer.padding ? size(buffer.padding) : "–"),
      cell(age, null, "positions since it was written"),
    );
  }

  #markPinned() {
    const stop = this.rows.get(this.state.pinned) ?? this.body.firstChild; // one stop for Tab
    for (const [buffer, row] of this.rows) {
      row.setAttribute("aria-current", buffer === this.state.pinned);
      row.tabIndex = row === stop ? 0 : -1;
    }
  }

  #key(event) {
    const { previousSibling, nextSibling } = event.target;
    const rows = { ArrowUp: previousSibling, ArrowDown: nextSibling };
    const row = { ...rows, Enter: event.target, " ": event.target }[event.key];
    if (row === undefined) return;
    event.preventDefault();
    event.stopPropagation();
    row?.focus();
    row?.click();
  }
}
