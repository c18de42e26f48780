// A stacked chart over time. Plotly reads markup in text, so it is given no name from the trace:
// the legends and the tooltip are our own elements.

const MARGIN = { l: 68, r: 22, t: 22, b: 28 };
const TIME_STEPS = [
  ...[1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((step) => [step, 2 * step, 5 * step]),
  ...[10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600].map((seconds) => seconds * 1e6),
];

function roundStep(least) {
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return [1, 2, 5, 10].map((factor) => factor * magnitude).find((step) => step >= least);
}

function ticks(from, to, step, format) {
  const first = Math.ceil(from / step);
  const length = Math.floor(to / step) - first + 1;
  const tickvals = Array.from({ length }, (_, index) => (first + index) * step);
  return { tickvals, ticktext: tickvals.map(format) };
}

function positionTicks([from, to], timed, most) {
  const least = (to - from) / most;
  const step = timed
    ? (TIME_STEPS.find((each) => each >= least) ?? roundStep(least / 3600e6) * 3600e6)
    : roundStep(least);
  return ticks(Math.max(from, 0), to, step, (position) => formatPosition(position, timed, step));
}

function sizeTicks(top, most) {
  const unit = 1024 ** sizePower(top / 2);
  const step = (roundStep((10 * top) / unit / most) * unit) / 10;
  const name = formatSize(unit).split(" ")[1];
  return ticks(0, top, Math.max(step, 1), (bytes) => `${+(bytes / unit).toFixed(1)} ${name}`);
}

// For each column of pixels, the point with the highest size in it, so that no peak is lost.
// It is -1 before the first point and after `end`.
function highestInColumns({ positions, sizes }, [from, to], columns, end) {
  const width = (to - from) / columns;
  let next = countUpTo(positions, Math.ceil(from) - 1);
  return Array.from({ length: columns }, (_, column) => {
    const left = from + column * width;
    if (left > end) return -1;
    let best = next - 1;
    for (; next < positions.length && positions[next] <= left + width; next++) {
      if (best < 0 || sizes[next] >= sizes[best]) best = next;
    }
    return best;
  });
}

class Chart {
  // The listeners are `zoom(range)`, where null is the whole run, and `pick(moment, band, position)`.
  constructor(node, listeners) {
    this.node = node;
    this.listeners = listeners;
    followGestures(this);
  }

  // `scene` has `positions` and the `sizes` that choose among them, `bands`, `lines`, `marks`,
  // `end`, `timed`, `describe(position)` and perhaps a `cursor`.
  async draw(scene, range) {
    this.scene = scene;
    this.range = range;
    this.width = Math.max(this.node.clientWidth - MARGIN.l - MARGIN.r, 50);
    this.height = Math.max(this.node.clientHeight - MARGIN.t - MARGIN.b, 50);
    this.moments = highestInColumns(scene, range, this.width, scene.end);
    const traces = [...this.bandTraces(), ...scene.lines.map((line) => this.lineTrace(line))];
    this.top = 1.05 * Math.max(1, ...traces.map((trace) => Math.max(...trace.y)));
    const settings = { displayModeBar: false, doubleClick: false, showTips: false };
    await Plotly.react(this.node, traces, this.layout(), settings);
  }

  // Steps through the columns, with a point only where the drawn moment changes.
  trace(moments, sizeOf) {
    const [from, to] = this.range;
    const [x, y] = [[], []];
    [...moments, -1].forEach((moment, column) => {
      const before = moments[column - 1] ?? -1;
      if (moment === before) return;
      x.push(from + ((to - from) * column) / this.width);
      y.push(sizeOf(moment < 0 ? before : moment));
    });
    return { type: "scatter", mode: "lines", x, y };
  }

  bandTraces() {
    const { bands } = this.scene;
    return bands.map((band, index) => {
      const stacked = bands.slice(0, index + 1);
      const heightAt = (moment) => stacked.reduce((sum, each) => sum + each.sizes[moment], 0);
      return {
        ...this.trace(this.moments, heightAt),
        fill: index ? "tonexty" : "tozeroy",
        fillcolor: band.color,
        line: { shape: "hv", width: 0, simplify: false },
      };
    });
  }

  lineTrace(line) {
    const moments = highestInColumns(line, this.range, this.width, this.scene.end);
    return {
      ...this.trace(moments, (moment) => line.sizes[moment]),
      line: { shape: "hv", width: 1.4, color: line.color, dash: line.dash, simplify: false },
    };
  }

  layout() {
    const { marks, cursor, timed } = this.scene;
    const [from, to] = this.range;
    const shown = marks.filter((mark) => from <= mark.position && mark.position <= to);
    const rules = shown.filter((mark) => mark.size === undefined);
    if (cursor !== undefined) rules.push({ position: cursor, color: themed("ink"), dash: "dot" });
    return {
      width: this.width + MARGIN.l + MARGIN.r,
      height: this.height + MARGIN.t + MARGIN.b,
      margin: { ...MARGIN, autoexpand: false },
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: themed("faint") },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      dragmode: false,
      showlegend: false,
      hovermode: false,
      xaxis: {
        type: "linear",
        range: [from, to],
        ...positionTicks(this.range, timed, this.width / 90),
        ticks: "outside",
        tickcolor: themed("edge"),
        fixedrange: true,
        showgrid: false,
        zeroline: false,
      },
      yaxis: {
        type: "linear",
        range: [0, this.top],
        ...sizeTicks(this.top, this.height / 32),
        ticklabelstandoff: 5,
        fixedrange: true,
        gridcolor: themed("rule"),
        zeroline: false,
      },
      shapes: rules.map(({ position, color, dash }) => ({
        type: "line",
        x0: position,
        x1: position,
        yref: "paper",
        y0: 0,
        y1: 1,
        line: { color, dash, width: dash ? 1 : 1.5 },
      })),
      annotations: shown.filter((mark) => mark.label).map((mark) => this.annotation(mark)),
    };
  }

  // A mark with a size points at the stack. Any other heads a rule, `row` lines from the top.
  annotation({ position, size, label, color, row = 0 }) {
    const [from, to] = this.range;
    const side = position - from > (to - from) / 5 ? -1 : 1;
    const common = {
      x: position,
      text: label,
      font: { color, size: 11, weight: "bold" },
      bgcolor: `${themed("card")}d9`,
      xanchor: side < 0 ? "right" : "left",
    };
    if (size !== undefined) {
      return {
        ...common,
        y: size,
        ax: 70 * side,
        ay: -8,
        arrowcolor: color,
        arrowwidth: 1,
        arrowhead: 6,
      };
    }
    return {
      ...common,
      yref: "paper",
      y: 1,
      yanchor: "bottom",
      yshift: -18 * row,
      showarrow: false,
    };
  }

  positionAt(x) {
    const [from, to] = this.range;
    const share = (x - this.node.getBoundingClientRect().left - MARGIN.l) / this.width;
    return from + (to - from) * Math.min(Math.max(share, 0), 1);
  }

  // The moment that is drawn under the mouse, and the band there, which is -1 above the stack.
  pointedAt(event) {
    const box = this.node.getBoundingClientRect();
    const moment = this.moments?.[Math.floor(event.clientX - box.left - MARGIN.l)] ?? -1;
    const share = 1 - (event.clientY - box.top - MARGIN.t) / this.height;
    if (moment < 0 || share < 0 || share > 1) return null;
    let height = 0;
    const reaches = (band) => (height += band.sizes[moment]) > share * this.top;
    return { moment, band: this.scene.bands.findIndex(reaches) };
  }

  showTooltip(event) {
    const tooltip = byId("tooltip");
    const pointed = event.buttons ? null : this.pointedAt(event);
    tooltip.hidden = !pointed;
    if (!pointed) return;
    const { positions, bands, lines, describe } = this.scene;
    const position = positions[pointed.moment];
    const rows = bands.map((band) => legendRow("div", band, band.sizes[pointed.moment]));
    rows[pointed.band]?.classList.add("pointed");
    tooltip.replaceChildren(
      element("div", "note", describe(position)),
      ...lines.map((line) => legendRow("div", line, valueAt(line, position))),
      ...rows.reverse(),
    );
    const { offsetWidth, offsetHeight } = tooltip;
    const fits = event.clientX + offsetWidth + 32 < innerWidth;
    const left = fits ? event.clientX + 16 : event.clientX - offsetWidth - 16;
    tooltip.style.left = `${Math.max(left, 0)}px`;
    tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - offsetHeight - 8)}px`;
  }
}
