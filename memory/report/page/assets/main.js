// What the reader has chosen, and the controls that change it.

const MOST_STEP_MARKS = 40;
const page = JSON.parse(byId("data").textContent);
const state = { view: null, job: null, grouping: null, range: null, moment: 0, band: -1 };
const chart = new Chart(byId("chart"), { zoom, pick: pickNear });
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
  return page.cutShort ? [{ position: end, color: themed("alarm"), label }] : [];
}

function stepMarks() {
  const [from, to] = shownRange();
  const { positions, stride } = state.view.steps;
  const [first, end] = [countUpTo(positions, from), countUpTo(positions, to)];
  if (!state.range || end - first > MOST_STEP_MARKS) return [];
  return [...positions.slice(first, end)].map((position, index) => ({
    position,
    color: themed("faint"),
    dash: "solid",
    label: end - first <= chart.width / 90 && `step ${(first + index + 1) * stride}`,
  }));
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
    lines: [{ ...view.reserved, name: "reserved", color: themed("ink"), dash: "solid" }],
    marks: [
      ...endMarks(view.timed ? page.end : view.end, "cut short"),
      ...stepMarks(),
      ...refusals.map(({ position, size, fatal }, index) => ({
        position,
        color: themed(fatal ? "alarm" : "warning"),
        dash: "dash",
        row: 3,
        label: index === refusals.length - 1 && `refused ${formatSize(size)}`,
      })),
      {
        position: view.positions[view.peak],
        size: peak,
        color: themed("ink"),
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
    { ...job.limit, name: "limit", color: themed("alarm"), dash: "dash" },
    { ...job.used, name: "used", color: themed("ink"), dash: "solid" },
    { ...job.allocated, name: "allocated", color: themed("accent"), dash: "dot" },
  ];
  return {
    ...job,
    timed: true,
    sizes: sumOf(job.bands, job.positions.length),
    bands: withColors(job.bands, PROCESS_COLORS),
    lines: lines.filter((line) => line.sizes),
    marks: [
      ...endMarks(job.end),
      ...page.deaths.map((death, index) => ({ ...death, color: themed("alarm"), row: index % 3 })),
    ],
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
  const total = scene.bands.reduce((sum, each) => sum + each.sizes[moment], 0);
  const totals = [sizeRow("Total", total, "total")];
  if (total !== view.sizes[moment]) totals.push(sizeRow("of which allocated", view.sizes[moment]));
  byId("legend").replaceChildren(...lines, ...buttons.reverse(), ...totals);
  const refusal = view.refusals.findLast((each) => each.moment === moment);
  byId("blocks").replaceChildren(
    ...(refusal ? [refusalPanel(refusal)] : []),
    ...blocksPanel(view, grouping, band, moment, format),
  );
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

// The range is kept within the run, and the panel goes to its peak.
function zoom(range) {
  const [first, last] = wholeRange();
  const narrowest = 4;
  const width = range && Math.max(range[1] - range[0], narrowest);
  const from = range && Math.min(Math.max(range[0], first), last - width);
  state.range = range && width < last - first ? [from, from + width] : null;
  if (!state.view) return draw();
  const { positions, sizes, peak } = state.view;
  if (!state.range) return pick(peak);
  const [inside, end] = state.range.map((edge) => countUpTo(positions, edge));
  let highest = inside < end ? inside : Math.max(inside - 1, 0);
  for (let moment = inside; moment < end; moment++) {
    if (sizes[moment] > sizes[highest]) highest = moment;
  }
  return pick(highest);
}

// A click beside a refusal's mark means the refusal.
function pickNear(moment, band, position) {
  const [from, to] = shownRange();
  const isNear = (each) => Math.abs(each.position - position) < (5 * (to - from)) / chart.width;
  return pick(state.view.refusals.findLast(isNear)?.moment ?? moment, band);
}

// Without a band, it takes the largest at that moment.
function pick(moment, band = -1) {
  const bands = state.view.groupings[state.grouping];
  const sizes = bands.map((each) => (each.kind === "mapped" ? 0 : each.sizes[moment]));
  state.moment = moment;
  state.band = band < 0 ? sizes.indexOf(Math.max(...sizes)) : band;
  return draw();
}

function showTarget({ view, refusal, grouping = state.grouping, moment, band }) {
  state.range = null;
  if (view !== undefined) return showView(view, refusal);
  if (refusal) return pick(state.view.refusals.at(-1).moment);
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
  const all = [page.ending, ...page.findings, ...findings].filter(Boolean);
  byId("findings").replaceChildren(...all.map((each) => findingTile(each, showTarget)));
}

async function showView(index, atRefusal = false) {
  delete document.body.dataset.ready;
  byId("view").selectedIndex = index;
  const view = await unpackView(page.views[index]);
  if (index !== byId("view").selectedIndex) return; // another was chosen meanwhile
  if (!view.timed || !state.view?.timed) state.range = null;
  state.view = view;
  state.grouping = view.grouping;
  showFindings([...view.findings, ...page.growth.filter(({ target }) => target?.view !== index)]);
  byId("groupings").replaceChildren(...Object.keys(view.groupings).map(groupingButton));
  byId("report").replaceChildren(
    element("h2", "", page.views[index].name),
    ...reportParts(view.report),
  );
  const refusal = view.refusals.at(-1);
  await pick(atRefusal || refusal?.fatal ? refusal.moment : view.peak);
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
  showFindings(page.growth);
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
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

start().catch((error) => {
  showMessage(`The page could not be drawn: ${error}`);
  throw error;
});
