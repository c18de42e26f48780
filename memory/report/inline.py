"""`Trace.report()`: the report as a string, which a notebook shows as HTML."""

from __future__ import annotations

import html
import io
from typing import Any

from memory.recording.owners import check_layout
from memory.report import sections, terminal
from memory.report.analyse.summary import summarize
from memory.report.holders import Layout
from memory.report.read import snapshot as snapshots
from memory.report.table import NUMERIC, Table


class Report(str):
    html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def report(snapshot: dict[str, Any], by: str | None, depth: int | None, top: int) -> Report:
    check_layout(by, depth, top)
    trace, text, parts = snapshots.read(snapshot), io.StringIO(), []
    for title, found in sections.sections(trace, summarize(trace), Layout(by, depth, top)):
        items = list(found)
        terminal.show(title, items, text)
        parts += [f"<h4>{html.escape(title)}</h4>"] if title else []
        parts += map(_as_html, items)
    made = Report(text.getvalue())
    # Without these classes, Jupyter would take what stands between two $ for a formula.
    made.html = f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
    return made


def _as_html(item: str | Table) -> str:
    if isinstance(item, str):
        return f"<p>{html.escape(item)}</p>"
    styles = [
        "text-align:right;white-space:nowrap"
        if name in NUMERIC
        else "text-align:left;white-space:pre-wrap"
        for name in item.header
    ]

    def row(cells: tuple[str, ...], tag: str) -> str:
        pairs = zip(styles, map(html.escape, cells), strict=True)
        return "<tr>" + "".join(f'<{tag} style="{s}">{text}</{tag}>' for s, text in pairs) + "</tr>"

    body = "".join(row(cells, "td") for cells in item.rows)
    return f"<table><thead>{row(item.header, 'th')}</thead><tbody>{body}</tbody></table>"
