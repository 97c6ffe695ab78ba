// The stacked bands, written straight into pixels. No screen has room for 50,000 shapes, so each
// column of pixels shows the fullest position that it covers, and a thin spike is never lost.

const UNLISTED = pixel("#8d97a5", 70);
const FADED = 50; // the alpha of a buffer that the search leaves out

function pixel(hex, alpha) {
  const channels = [1, 3, 5].map((i) => parseInt(hex.slice(i, i + 2), 16));
  return new Uint32Array(new Uint8Array([...channels, alpha]).buffer)[0];
}

const PIXELS = new WeakMap();

/** A legend entry's shades as pixels: faded, and then in full. */
function pixelsOf(entry) {
  if (!PIXELS.has(entry)) {
    PIXELS.set(entry, [FADED, 255].map((alpha) => entry.shades.map((hex) => pixel(hex, alpha))));
  }
  return PIXELS.get(entry);
}

/** The position that each of `width` columns shows, when they span `from` up to `to`. */
export function sample(stack, from, to, width) {
  const step = (to - from) / width;
  const last = stack.curve.length - 1;
  return Int32Array.from({ length: width }, (_, x) => {
    const first = Math.min(last, Math.floor(from + x * step));
    return stack.highest(first, Math.min(last, Math.floor(from + (x + 1) * step) - 1));
  });
}

/** The first column that shows `position` or a later one. */
function columnOf(samples, position) {
  let [low, high] = [0, samples.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (samples[middle] < position) low = middle + 1;
    else high = middle;
  }
  return low;
}

export function paint(canvas, stack, samples, pixelsPerByte, state) {
  const { width, height } = canvas;
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  const bytes = new Float64Array(width);
  const painted = new Int32Array(width);
  const raise = (x, top, colour) => {
    for (let y = painted[x]; y < top; y++) pixels[(height - 1 - y) * width + x] = colour;
    painted[x] = top;
  };
  let turn = 0;
  const turns = new Map();
  for (const buffer of stack.buffers) {
    const shades = pixelsOf(state.legendEntry(buffer))[+state.matches(buffer)];
    const isThick = buffer.bytes * pixelsPerByte >= 2; // thinner ones would only flicker
    if (isThick && !turns.has(buffer.rank)) turns.set(buffer.rank, turn++);
    const colour = shades[isThick ? turns.get(buffer.rank) % shades.length : 0];
    const stop = columnOf(samples, buffer.end + 1);
    for (let x = columnOf(samples, buffer.start); x < stop; x++) {
      const top = Math.round((bytes[x] += buffer.bytes) * pixelsPerByte);
      if (top > painted[x]) raise(x, top, colour);
    }
  }
  samples.forEach((at, x) => raise(x, Math.round(stack.curve[at] * pixelsPerByte), UNLISTED));
  canvas.getContext("2d").putImageData(image, 0, 0);
}

/** Where `target` lies: runs of columns `from` up to `to`, each with the bytes `below` it. */
export function runsOf(stack, samples, target) {
  const steps = new Float64Array(samples.length + 1);
  const first = columnOf(samples, target.start);
  const stop = columnOf(samples, target.end + 1);
  for (const buffer of stack.buffers) {
    if (buffer === target) break;
    if (buffer.end < target.start || buffer.start > target.end) continue;
    steps[Math.max(first, columnOf(samples, buffer.start))] += buffer.bytes;
    steps[columnOf(samples, buffer.end + 1)] -= buffer.bytes;
  }
  const runs = [];
  for (let x = first, below = 0; x < stop; x++) {
    below += steps[x];
    if (runs.at(-1)?.below === below) runs.at(-1).to = x + 1;
    else runs.push({ from: x, to: x + 1, below });
  }
  return runs;
}
