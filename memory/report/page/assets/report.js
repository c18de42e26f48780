// The findings above the charts, and the report's text and tables below them.

// A finding with a `target` is a button, which calls `show` with it.
function findingTile({ tone, topic, figure, detail, target }, show) {
  const tile = element(
    target ? "button" : "div",
    `finding ${tone}`,
    element("span", "topic", topic),
    element("span", "figure", figure),
    element("span", "detail", detail),
  );
  if (target) tile.addEventListener("click", () => show(target));
  return tile;
}

function reportTable({ header, rows }) {
  const row = (cells, tag) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const table = element("table", "", row(header, "th"), ...rows.map((cells) => row(cells, "td")));
  const frame = element("div", "scrolls", table);
  frame.tabIndex = 0;
  return frame;
}

// Tables that follow each other stand side by side.
function reportParts(paragraphs) {
  const parts = [];
  for (const paragraph of paragraphs) {
    if (typeof paragraph === "string") {
      parts.push(element("p", "", paragraph));
    } else {
      if (parts.at(-1)?.className !== "tables") parts.push(element("div", "tables"));
      parts.at(-1).append(reportTable(paragraph));
    }
  }
  return parts;
}
