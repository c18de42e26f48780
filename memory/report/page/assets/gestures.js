// The mouse, fingers and the keyboard on a chart. Plotly gets none of their events.

const SHORTEST_DRAG = 8; // pixels
const DOUBLE_TAP = 400; // milliseconds

function followGestures(chart) {
  const { node, listeners } = chart;
  const selection = element("div", "selection");
  let [pressedAt, tappedAt] = [null, -Infinity];
  const isDrag = (event) => Math.abs(event.clientX - pressedAt) >= SHORTEST_DRAG;
  const release = () => {
    pressedAt = null;
    selection.remove();
  };

  node.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    pressedAt = event.clientX;
    node.setPointerCapture(event.pointerId);
  });
  node.addEventListener("pointermove", (event) => {
    chart.showTooltip(event);
    if (pressedAt === null || !isDrag(event)) return;
    selection.style.left = `${Math.min(pressedAt, event.clientX) - node.getBoundingClientRect().left}px`;
    selection.style.width = `${Math.abs(event.clientX - pressedAt)}px`;
    node.append(selection);
  });
  node.addEventListener("pointerup", (event) => {
    if (pressedAt === null) return;
    if (isDrag(event)) {
      listeners.zoom([pressedAt, event.clientX].map((x) => chart.positionAt(x)).sort((a, b) => a - b));
    } else if (event.pointerType === "touch" && event.timeStamp - tappedAt < DOUBLE_TAP) {
      listeners.zoom(null);
    } else {
      const pointed = chart.pointedAt(event);
      if (pointed) listeners.pick?.(pointed.moment, pointed.band, chart.positionAt(event.clientX));
      tappedAt = event.timeStamp;
    }
    release();
  });
  node.addEventListener("pointercancel", release);
  node.addEventListener("pointerleave", () => (byId("tooltip").hidden = true));
  node.addEventListener("dblclick", () => listeners.zoom(null));
  node.addEventListener("keydown", (event) => {
    const act = keyAction(chart, event);
    if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    act();
  });
}

function keyAction(chart, { key, shiftKey }) {
  const { listeners, range, scene } = chart;
  const [from, to] = range;
  const centre = Math.min(Math.max(scene.cursor ?? (from + to) / 2, from), to);
  const scaled = (factor) => range.map((edge) => centre + (edge - centre) * factor);
  const move = (direction) => {
    if (shiftKey || !listeners.pick) {
      return listeners.zoom(range.map((edge) => edge + (direction * (to - from)) / 4));
    }
    const drawn = [...new Set(chart.moments)].filter((moment) => moment >= 0);
    const beyond = drawn.filter((moment) => (scene.positions[moment] - centre) * direction > 0);
    if (beyond.length) listeners.pick(beyond.at(direction > 0 ? 0 : -1));
  };
  return new Map([
    ["+", () => listeners.zoom(scaled(0.5))],
    ["=", () => listeners.zoom(scaled(0.5))],
    ["-", () => listeners.zoom(scaled(2))],
    ["0", () => listeners.zoom(null)],
    ["Escape", () => listeners.zoom(null)],
    ["ArrowLeft", () => move(-1)],
    ["ArrowRight", () => move(1)],
  ]).get(key);
}
