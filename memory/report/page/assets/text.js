// Figures as people read them, and elements that hold text.

// Strings become text nodes. Names from the trace reach the page in no other way.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function byId(id) {
  return document.getElementById(id);
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function sizePower(bytes) {
  return Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 6);
}

function formatSize(bytes) {
  const power = sizePower(bytes);
  return power ? `${(bytes / 1024 ** power).toFixed(2)} ${"KMGTPE"[power - 1]}iB` : `${bytes} B`;
}

function formatTime(microseconds, decimals) {
  const seconds = Number((microseconds / 1e6).toFixed(decimals));
  if (seconds < 120) return `${seconds.toFixed(decimals)} s`;
  const rest = (seconds % 60).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0");
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes}m ${rest}s`;
  return `${Math.floor(minutes / 60)}h ${String(minutes % 60).padStart(2, "0")}m ${rest}s`;
}

// A position is in microseconds, or in events if the trace has no times.
// `precision` is the smallest distance that the text must tell apart.
function formatPosition(position, timed, precision) {
  if (!timed) return `event ${position.toLocaleString("en")}`;
  const decimals = Math.ceil(6 - Math.log10(Math.max(precision, 1)) - 1e-9);
  return formatTime(position, Math.max(decimals, 0));
}

// The mark of a band, or of a line, which has a `dash`.
function swatch(series) {
  const mark = element("span", series.dash ? `swatch line ${series.dash}` : "swatch");
  mark.style[series.dash ? "color" : "background"] = series.color;
  return mark;
}

// What is too long is cut from the left, since paths differ at their ends.
function nameOf(text) {
  const name = element("span", "name", element("bdi", "", text));
  name.title = text;
  return name;
}

function sizeRow(name, bytes, className = "") {
  return element("div", `row ${className}`, nameOf(name), element("span", "size", formatSize(bytes)));
}

function legendRow(tag, series, bytes) {
  const row = element(tag, "row", swatch(series), nameOf(series.name));
  if (bytes !== undefined) row.append(element("span", "size", formatSize(bytes)));
  return row;
}
