// The colours of bands and lines.

// Those that page.css has for the light and the dark theme.
function themed(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

const ROLE_COLORS = new Map([
  ["parameters", "#3d6bb3"],
  ["optimizer", "#8a6bbe"],
  ["gradients", "#3aa38b"],
  ["batches", "#79c3e6"],
  ["activations", "#f2a93b"],
  ["temporaries", "#a9774f"],
  ["other", "#df6f7c"],
]);
const KIND_COLORS = { rest: "#b9c0cb", mapped: "#c9d8ee" };
const BAND_COLORS = [...ROLE_COLORS.values(), "#9dbb4f", "#e3a6d3", "#2c7480"];
const PROCESS_COLORS = [
  "#9bbce8",
  "#8fcfc0",
  "#e6cd8f",
  "#cdb4de",
  "#eab3a6",
  "#b7d193",
  "#9fd3e8",
  "#d3b9a0",
];

function withColors(bands, palette, fixed = new Map()) {
  const unused = palette.filter((color) => ![...fixed.values()].includes(color));
  let next = 0;
  return bands.map((band) => ({
    ...band,
    color: KIND_COLORS[band.kind] ?? fixed.get(band.name) ?? unused[next++ % unused.length],
  }));
}
