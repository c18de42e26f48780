// What the reader has chosen, and the controls that change it.

const page = JSON.parse(byId("data").textContent);
const state = { view: null, job: null, grouping: null, range: null, moment: 0, band: -1 };
const chart = new Chart(byId("chart"), { zoom, pick });
const jobChart = new Chart(byId("job-chart"), { zoom });

// The whole run, with a margin that shows what happened at its very start and end.
function wholeRange() {
  const end = Math.max(state.view?.timed === false ? state.view.end : page.end, 1);
  return [-0.004 * end, 1.008 * end];
}

function shownRange() {
  return state.range ?? wholeRange();
}

function format(position) {
  const [from, to] = shownRange();
  return formatPosition(position, state.view?.timed ?? true, (to - from) / 1000);
}

function describe(position) {
  const steps = state.view?.steps;
  if (!steps?.positions.length) return format(position);
  const count = countUpTo(steps.positions, position) * steps.stride;
  return `${format(position)}, after ${steps.stride > 1 ? "about " : ""}${counted(count, "step")}`;
}

function endMarks(end, label) {
  return page.cutShort ? [{ position: end, color: ALARM, label }] : [];
}

function ourScene() {
  const { view, grouping, moment } = state;
  const [from, to] = shownRange();
  const refusals = view.refusals.filter(({ position }) => from <= position && position <= to);
  const peak = view.sizes[view.peak];
  return {
    ...view,
    bands: withColors(
      view.groupings[grouping],
      BAND_COLORS,
      grouping === "role" ? ROLE_COLORS : undefined,
    ),
    lines: [{ ...view.reserved, name: "reserved", color: INK, dash: "solid" }],
    marks: [
      ...endMarks(view.timed ? page.end : view.end, "cut short"),
      ...refusals.map(({ position, size }, index) => ({
        position,
        color: ALARM,
        dash: "dash",
        row: 3,
        label: index === refusals.length - 1 && `refused ${formatSize(size)}`,
      })),
      {
        position: view.positions[view.peak],
        size: peak,
        color: INK,
        label: `peak ${formatSize(peak)}`,
      },
    ],
    cursor: view.positions[moment],
    describe,
  };
}

function jobScene() {
  const { job } = state;
  const lines = [
    { ...job.limit, name: "limit", color: ALARM, dash: "dash" },
    { ...job.used, name: "used", color: INK, dash: "solid" },
    { ...job.allocated, name: "allocated", color: "#2f5fa8", dash: "dot" },
  ];
  return {
    ...job,
    timed: true,
    sizes: sumOf(job.bands, job.positions.length),
    bands: withColors(job.bands, PROCESS_COLORS),
    lines: lines.filter((line) => line.sizes),
    marks: endMarks(job.end),
    cursor: state.view?.positions[state.moment],
    describe,
  };
}

function drawPanel(scene) {
  const { view, grouping, moment, band } = state;
  const position = view.positions[moment];
  byId("moment").textContent =
    `At ${moment === view.peak ? "the peak, " : ""}${describe(position)}`;
  const buttons = scene.bands.map((each, index) => {
    const button = legendRow("button", each, each.sizes[moment]);
    button.ariaPressed = index === band;
    button.addEventListener("click", async () => {
      await pick(moment, index);
      byId("legend").querySelector("[aria-pressed=true]").focus();
    });
    return button;
  });
  const lines = scene.lines.map((line) => legendRow("div", line, valueAt(line, position)));
  byId("legend").replaceChildren(...lines, ...buttons.reverse());
  byId("blocks").replaceChildren(...blocksPanel(view, grouping, band, moment, format));
  for (const button of byId("groupings").children) button.ariaPressed = button.value === grouping;
}

async function draw() {
  delete document.body.dataset.ready;
  byId("reset").disabled = !state.range;
  if (state.job) {
    const scene = jobScene();
    const entries = [...scene.bands, ...scene.lines].map((series) => legendRow("li", series));
    byId("job-legend").replaceChildren(...entries);
    await jobChart.draw(scene, shownRange());
  }
  if (state.view) {
    const scene = ourScene();
    drawPanel(scene);
    await chart.draw(scene, shownRange());
  }
  document.body.dataset.ready = "true";
}

function zoom(range) {
  const narrowest = 4;
  state.range = range && [range[0], Math.max(range[1], range[0] + narrowest)];
  return draw();
}

// Without a band, it takes the largest at that moment.
function pick(moment, band = -1) {
  const bands = state.view.groupings[state.grouping];
  const sizes = bands.map((each) => (each.kind === "mapped" ? 0 : each.sizes[moment]));
  state.moment = moment;
  state.band = band < 0 ? sizes.indexOf(Math.max(...sizes)) : band;
  return draw();
}

function showTarget({ view, grouping = state.grouping, moment, band }) {
  state.range = null;
  if (view !== undefined) return showView(view);
  state.grouping = grouping;
  return pick(moment, band);
}

function groupingButton(grouping) {
  const button = element("button", "", grouping);
  button.value = grouping;
  button.addEventListener("click", () => {
    state.grouping = grouping;
    pick(state.moment);
  });
  return button;
}

function showFindings(findings) {
  byId("findings").replaceChildren(...findings.map((each) => findingTile(each, showTarget)));
}

async function showView(index) {
  delete document.body.dataset.ready;
  byId("view").selectedIndex = index;
  const view = await unpackView(page.views[index]);
  if (index !== byId("view").selectedIndex) return; // another was chosen meanwhile
  if (!view.timed || !state.view?.timed) state.range = null;
  state.view = view;
  state.grouping = view.grouping;
  const general = page.findings.filter(({ target }) => !target);
  const elsewhere = page.findings.filter(({ target }) => target && target.view !== index);
  showFindings([...general, ...view.findings, ...elsewhere]);
  byId("groupings").replaceChildren(...Object.keys(view.groupings).map(groupingButton));
  byId("report").replaceChildren(
    element("h2", "", page.views[index].name),
    ...reportParts(view.report),
  );
  await pick(view.peak);
}

function showMessage(text) {
  byId("message").textContent = text;
  byId("message").hidden = !text;
}

async function start() {
  const hasViews = page.views.length > 0;
  state.job = page.job && (await unpack(page.job));
  const overview = reportParts((await unpack(page.overview)).report);
  byId("overview").replaceChildren(element("h2", "", "The whole run"), ...overview);
  byId("overview").hidden = !overview.length;
  showMessage(page.message);
  showFindings(page.findings);
  document.querySelector("main").hidden = !hasViews && !state.job;
  byId("job").hidden = !state.job;
  for (const part of document.querySelectorAll("#view-choice, #ours, aside, #report")) {
    part.hidden = !hasViews;
  }
  byId("view").append(...page.views.map((view) => new Option(view.name)));
  byId("view").addEventListener("change", (event) => showView(event.target.selectedIndex));
  byId("reset").addEventListener("click", () => zoom(null));
  await (hasViews ? showView(0) : draw());
  addEventListener("resize", draw);
}

start().catch((error) => {
  showMessage(`The page could not be drawn: ${error}`);
  throw error;
});
