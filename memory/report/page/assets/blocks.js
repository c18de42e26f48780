// The blocks of one band at one moment, by origin, with their stacks.

const MOST_ORIGINS = 100;
const MOST_BLOCKS = 8;

// Each holder has its `origin`, its `size` and `count` in all, and the `blocks` that are known
// one by one. The largest comes first.
function holdersAt(view, grouping, band, moment) {
  const holders = new Map();
  const add = (index, size, count) => {
    const origin = view.origins[index];
    if (origin.bands[grouping] !== band) return undefined;
    if (!holders.has(index)) holders.set(index, { origin, size: 0, count: 0, blocks: [] });
    const holder = holders.get(index);
    holder.size += size;
    holder.count += count;
    return holder;
  };
  const { blocks, folded } = view;
  blocks.origins.forEach((origin, block) => {
    if (blocks.firsts[block] <= moment && moment < blocks.firsts[block] + blocks.spans[block]) {
      add(origin, blocks.sizes[block], 1)?.blocks.push(block);
    }
  });
  folded.origins.forEach((origin, change) => {
    if (folded.moments[change] <= moment) add(origin, folded.sizes[change], folded.counts[change]);
  });
  return [...holders.values()].filter((holder) => holder.count).sort((a, b) => b.size - a.size);
}

function frameItem({ text, user }) {
  return element("li", user ? "user" : "library", text);
}

// Innermost first. A long run of library frames shows its first, and opens on a click.
function stackList(frames) {
  const runs = [];
  for (const frame of frames) {
    if (!frame.user && runs.length && !runs.at(-1)[0].user) runs.at(-1).push(frame);
    else runs.push([frame]);
  }
  const items = runs.flatMap((run) => {
    if (run.length < 3) return run.map(frameItem);
    const summary = element("summary", "", `${run.length - 1} more library frames`);
    const rest = element("details", "", summary, element("ol", "", ...run.slice(1).map(frameItem)));
    return [frameItem(run[0]), element("li", "library", rest)];
  });
  return element("ol", "stack", ...items);
}

function blockList(view, holder, format) {
  const { sizes, births, lives } = view.blocks;
  const largest = holder.blocks.sort((a, b) => sizes[b] - sizes[a]).slice(0, MOST_BLOCKS);
  const item = (size, text) =>
    element(
      "li",
      "",
      element("span", "size", formatSize(size)),
      " ",
      element("span", "note", text),
    );
  const items = largest.map((block) => {
    const [birth, life] = [births[block], lives[block]];
    const from = birth < 0 ? "from before the recording" : `from ${format(birth)}`;
    return item(
      sizes[block],
      `${from}${life < 0 ? ", never freed" : ` to ${format(birth + life)}`}`,
    );
  });
  if (holder.count > largest.length) {
    const listed = largest.reduce((sum, block) => sum + sizes[block], 0);
    const noun = largest.length ? "more block" : "block";
    items.push(item(holder.size - listed, `in ${counted(holder.count - largest.length, noun)}`));
  }
  return element("ul", "block-list", ...items);
}

function holderItem(view, holder, format) {
  const { names, labels, frames, omitted } = holder.origin;
  const summary = element(
    "summary",
    "",
    element("span", "size", formatSize(holder.size)),
    names.line,
    element("span", "note", [counted(holder.count, "block"), ...labels].join(" · ")),
  );
  const item = element("details", "origin", summary);
  if (frames.length) item.append(stackList(frames.map((frame) => view.frames[frame])));
  if (omitted) item.append(element("p", "note", `${counted(omitted, "outer frame")} left out.`));
  item.append(blockList(view, holder, format));
  return item;
}

function mappedItems(view) {
  const about =
    "These parameters lie outside our blocks, as in a mapped file, so they count in neither " +
    "allocated nor reserved. The largest over the whole run:";
  const rows = view.mappedModules.map(({ name, size }) => sizeRow(name, size));
  return [element("p", "note", about), ...rows];
}

// The groups that share the last band.
function memberRows(holders, grouping) {
  const sizes = new Map();
  for (const { origin, size } of holders) {
    const name = origin.names[grouping];
    sizes.set(name, (sizes.get(name) ?? 0) + size);
  }
  return [...sizes].sort((a, b) => b[1] - a[1]).map(([name, size]) => sizeRow(name, size));
}

function refusalPanel({ fatal, text, frames }) {
  const title = fatal ? "This refusal ended the run" : "Refused, and the program went on";
  const parts = [element("h3", "", title), element("p", "", `It was ${text}`)];
  return element("div", `refusal ${fatal ? "alarm" : "warning"}`, ...parts, stackList(frames));
}

function blocksPanel(view, grouping, index, moment, format) {
  const band = view.groupings[grouping][index];
  if (!band) return [element("p", "note", "Click a band to see its blocks.")];
  const total = band.sizes[moment];
  const heading = element("h3", "", `${band.name}: ${formatSize(total)}`);
  if (band.kind === "mapped") return [heading, ...mappedItems(view)];

  const all = holdersAt(view, grouping, index, moment);
  const holders = all.slice(0, MOST_ORIGINS);
  const items = holders.map((holder) => holderItem(view, holder, format));
  if (items.length) items[0].open = true;
  if (band.kind === "rest") items.unshift(...memberRows(all, grouping));
  const missing = total - holders.reduce((sum, holder) => sum + holder.size, 0);
  if (missing > 0) {
    const text = `This list is partial: it leaves out ${formatSize(missing)} of this band.`;
    items.unshift(element("p", "note partial", text));
  }
  return [heading, ...(items.length ? items : [element("p", "note", "No blocks at this moment.")])];
}
