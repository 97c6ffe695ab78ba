// What the reader has chosen. Every part of the viewer listens here, and none talks to another.

import { clamp } from "./dom.js";

const SEARCHED = ["name", "shape", "opcode", "kind", "role", "module", "scope", "source", "code"];

export class State {
  #listeners = [];

  constructor(profiles, space, schemes) {
    this.profiles = profiles;
    this.schemes = schemes;
    this.scheme = "kind"; // how the buffers are coloured
    this.side = 0; // the profile that the table lists
    this.position = profiles[0].stack(space).peakPosition;
    this.pinned = null;
    this.space = space;
    this.search = "";
    this.toScale = false;
  }

  get profile() {
    return this.profiles[this.side];
  }

  get stack() {
    return this.profile.stack(this.space);
  }

  /** Calls `listener` once for each change that touches any of `fields`. */
  watch(fields, listener) {
    this.#listeners.push({ fields, listener });
  }

  set(changes) {
    const changed = Object.keys(changes).filter((field) => this[field] !== changes[field]);
    Object.assign(this, changes);
    this.position = clamp(this.position, 0, this.profile.length - 1);
    for (const { fields, listener } of this.#listeners) {
      if (fields.some((field) => changed.includes(field))) listener();
    }
  }

  /** Pins `buffer` and goes to where it is live, at the highest point of its life if need be. */
  reveal(buffer) {
    const { side, space, start, end } = buffer;
    const isLive = side === this.side && start <= this.position && this.position <= end;
    const position = isLive ? this.position : this.profiles[side].stack(space).highest(start, end);
    this.set({ side, space, position, pinned: buffer });
  }

  legendEntry(buffer) {
    return this.schemes[this.scheme].of(buffer);
  }

  matches(buffer) {
    if (!this.search) return true;
    buffer.haystack ??= SEARCHED.map((field) => buffer[field]).join(" ").toLowerCase();
    return this.search.split(" ").every((word) => buffer.haystack.includes(word));
  }
}
