// Sizes in powers of 1024, spelled as `tpumem.size` spells them.

/** Python rounds an exact half to the even digit, and `toFixed` would round it up. */
function decimals(digits) {
  const places = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return new Intl.NumberFormat("en-US", { ...places, roundingMode: "halfEven", useGrouping: false });
}

const UNITS = [
  { name: "GiB", bytes: 2 ** 30, format: decimals(2) },
  { name: "MiB", bytes: 2 ** 20, format: decimals(1) },
  { name: "KiB", bytes: 2 ** 10, format: decimals(1) },
  { name: "B", bytes: 1, format: decimals(0) },
];

function unitOf(bytes) {
  return UNITS.find((unit) => Math.abs(bytes) >= unit.bytes) ?? UNITS.at(-1);
}

export function size(bytes) {
  const unit = unitOf(bytes);
  return `${unit.format.format(bytes / unit.bytes)} ${unit.name}`;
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
