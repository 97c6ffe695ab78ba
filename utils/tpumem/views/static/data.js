// Unpacking what page.py packed, and asking it what is live.

export const HBM = 0;

const SPACE_NAMES = {
  0: "HBM",
  1: "On chip (VMEM)",
  2: "On chip (SFLAG)",
  3: "On chip (CMEM)",
  5: "Host",
  6: "On chip (SMEM)",
};

export function spaceName(space) {
  return SPACE_NAMES[space] ?? `Memory space ${space}`;
}

export async function unpack(packed) {
  const letters = atob(packed);
  const bytes = new Uint8Array(letters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const data = await new Response(stream).json();
  return { ...data, profiles: data.profiles.map((raw, side) => new Profile(raw, side)) };
}

class Profile {
  #stacks = new Map();

  constructor(raw, side) {
    Object.assign(this, raw);
    this.side = side;
    this.hasCurve = raw.curve.length > 0;
    this.length = Math.max(1, raw.curve.length); // a list of buffers is drawn as one position
    this.buffers = readBuffers(raw, side);
    this.spaces = [...new Set([HBM, ...this.buffers.map((buffer) => buffer.space)])];
  }

  stack(space) {
    if (!this.#stacks.has(space)) this.#stacks.set(space, new Stack(this, space));
    return this.#stacks.get(space);
  }
}

// One literal makes every buffer, which keeps a pass over 50,000 of them quick.
function readBuffers({ columns, arrays, sites, places, spike }, side) {
  const inSpike = new Set(spike);
  return columns.producer.map((producer, index) => {
    const { shape, bytes, padding, kind, space, donated } = arrays.rows[arrays.row[index]];
    const { opcode, scope, cores, source, code } = sites.rows[sites.row[index]];
    const { role, module, colour } = places.rows[places.row[index]];
    return {
      side,
      index,
      name: columns.name[index] ?? producer,
      shape,
      bytes,
      padding,
      kind,
      space,
      donated,
      start: columns.start[index],
      end: columns.end[index],
      storage: columns.storage[index],
      spike: inSpike.has(index),
      producer,
      lastUser: columns.lastUser[index],
      opcode,
      scope,
      cores,
      source,
      code,
      role,
      module,
      colour, // which of the coloured modules it is in
      rank: 0, // the place of its in-place chain in the stack
      haystack: null, // what a search looks through, made on first use
    };
  });
}

/** The buffers of one memory space, from the bottom of the chart to the top. */
class Stack {
  constructor(profile, space) {
    const own = profile.buffers.filter((buffer) => buffer.space === space);
    this.buffers = stacked(own, profile.hasCurve);
    // A source may list only some buffers, so its own totals come first.
    const listed = summed(own, profile.length);
    if (space !== HBM) this.curve = listed;
    else this.curve = profile.hasCurve ? profile.curve : [Math.max(listed[0], profile.peak)];
    this.peakPosition = this.highest(0, profile.length - 1);
    this.peak = this.curve[this.peakPosition];
    this.hasUnlisted = listed.some((bytes, at) => bytes < this.curve[at]);
  }

  highest(first, last) {
    let best = first;
    for (let i = first + 1; i <= last; i++) if (this.curve[i] > this.curve[best]) best = i;
    return best;
  }

  liveAt(position) {
    if (this.last?.position !== position) {
      const live = this.buffers.filter(({ start, end }) => start <= position && position <= end);
      this.last = { position, live }; // the tip, the click and the table all ask the same
    }
    return this.last.live;
  }

  /** The buffer that lies `height` bytes up the stack, if any. */
  bufferAt(position, height) {
    let top = 0;
    return this.liveAt(position).find((buffer) => (top += buffer.bytes) > height);
  }
}

function summed(buffers, length) {
  const curve = new Float64Array(length + 1);
  for (const { start, end, bytes } of buffers) {
    curve[start] += bytes;
    curve[end + 1] -= bytes;
  }
  for (let i = 1; i < length; i++) curve[i] += curve[i - 1];
  return curve.subarray(0, length);
}

/** The longest-lived go lowest, and an in-place chain keeps one place and one shade. */
function stacked(buffers, hasCurve) {
  const chains = new Map();
  for (const buffer of buffers) {
    const key = hasCurve ? buffer.storage : buffer.index;
    if (!chains.has(key)) chains.set(key, { members: [], life: 0, bytes: buffer.bytes });
    const chain = chains.get(key);
    chain.members.push(buffer);
    chain.life += buffer.kind === "temporary" ? buffer.end - buffer.start + 1 : 2 ** 40;
  }
  const order = [...chains.values()].sort((a, b) => b.life - a.life || b.bytes - a.bytes);
  order.forEach(({ members }, rank) => members.forEach((buffer) => (buffer.rank = rank)));
  return order.flatMap(({ members }) => members);
}
