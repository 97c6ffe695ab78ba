// Sizes in powers of 1024, spelled as `tpumem.size` spells them.

const UNITS = [
  { name: "GiB", bytes: 2 ** 30, digits: 2 },
  { name: "MiB", bytes: 2 ** 20, digits: 1 },
  { name: "KiB", bytes: 2 ** 10, digits: 1 },
  { name: "B", bytes: 1, digits: 0 },
];

function unitOf(bytes) {
  return UNITS.find((unit) => Math.abs(bytes) >= unit.bytes) ?? UNITS.at(-1);
}

export function size(bytes) {
  const unit = unitOf(bytes);
  return `${(bytes / unit.bytes).toFixed(unit.digits)} ${unit.name}`;
}

const thousands = new Intl.NumberFormat("en-US");

export function count(n, noun = "") {
  return noun ? `${thousands.format(n)} ${noun}${n === 1 ? "" : "s"}` : thousands.format(n);
}

/** About `wanted` round numbers from `low` to `high`, at least `finest` apart. */
export function ticks(low, high, wanted, finest = 0) {
  const rough = Math.max((high - low) / wanted, finest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((n) => n * power).find((candidate) => candidate >= rough);
  const values = [];
  for (let i = Math.ceil(low / step); i * step <= high; i++) values.push(+(i * step).toFixed(6));
  return values;
}

export function sizeTicks(top, wanted) {
  const unit = unitOf(top);
  return ticks(0, top / unit.bytes, wanted, 1 / unit.bytes).map((n) => ({
    bytes: n * unit.bytes,
    text: n ? `${n} ${unit.name}` : "0",
  }));
}
