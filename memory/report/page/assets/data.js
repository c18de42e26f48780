// Reads the data that packing.py has put in the page.

async function unpack(packed) {
  const letters = atob(packed);
  const bytes = new Uint8Array(letters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = letters.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return restoreArrays(await new Response(stream).json());
}

async function unpackView({ chart, blocks }) {
  const view = Object.assign(...(await Promise.all([unpack(chart), unpack(blocks)])));
  // But for the mapped band, every grouping adds up to the allocated bytes.
  const bands = view.groupings.line.filter((band) => band.kind !== "mapped");
  return { ...view, sizes: sumOf(bands, view.positions.length) };
}

function restoreArrays(value) {
  if (value === null || typeof value !== "object") return value;
  if (value.differences) {
    const sums = new Float64Array(value.differences);
    for (let index = 1; index < sums.length; index++) sums[index] += sums[index - 1];
    return sums;
  }
  if (typeof value[0] === "number") return value; // a plain list, which can be long
  for (const key of Object.keys(value)) value[key] = restoreArrays(value[key]);
  return value;
}

// How many of the sorted values are at most `limit`.
function countUpTo(sorted, limit) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= limit) low = middle + 1;
    else high = middle;
  }
  return low;
}

// A line keeps each value until its next point.
function valueAt(line, position) {
  return line.sizes[countUpTo(line.positions, position) - 1] ?? 0;
}

function sumOf(bands, length) {
  const total = new Float64Array(length);
  for (const { sizes } of bands) {
    for (let moment = 0; moment < length; moment++) total[moment] += sizes[moment];
  }
  return total;
}
