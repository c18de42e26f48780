"""The report as one offline page with interactive charts. assets/ has the browser's side."""

from __future__ import annotations

import base64
import functools
import hashlib
import html
import importlib.util
import json
import math
from importlib import resources
from pathlib import Path
from string import Template

from memory._errors import UnsupportedError
from memory.recording.owners import counted
from memory.report import sections, words
from memory.report.analyse.summary import Row, file_warnings
from memory.report.holders import Layout
from memory.report.page import findings
from memory.report.page.job import packed_job
from memory.report.page.moments import NS_PER_US, Clock
from memory.report.page.packing import Data, pack
from memory.report.page.view import packed_view, paragraph_data
from memory.report.read.history import History, Trace

# For the packed data. plotly's 4.7 MB come on top, and the page stays under 10 MB.
MOST_DATA_BYTES = 4_600_000
MOST_VIEWS = 200
_JOB_SHARE = 0.1
_MOST_WARNINGS, _MOST_DEATHS, _LEAST_ROWS = 5, 50, 30
_SCRIPTS = ("text", "data", "colors", "gestures", "chart", "blocks", "report", "main")


def render(title: str, trace: Trace, summaries: list[Row], layout: Layout) -> str:
    layout = layout._replace(top=max(layout.top, _LEAST_ROWS))
    parts = _fixed_parts()
    # Without "<", nothing in the data can end its script element.
    data = json.dumps(_data(trace, summaries, layout)).replace("<", "\\u003c")
    return Template(_asset("page.html")).substitute(parts, title=html.escape(title), data=data)


@functools.cache
def _fixed_parts() -> dict[str, str]:
    scripts = {
        "plotly": _plotly_script(),
        "script": "\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
    }
    digests = [hashlib.sha256(script.encode()).digest() for script in scripts.values()]
    allowed = " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
    policy = (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
        "img-src data:; base-uri 'none'; form-action 'none'"  # plotly 6 probes with an inline image
    )
    return scripts | {"policy": policy, "style": _asset("page.css")}


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")


def _plotly_script() -> str:
    """The page needs only plotly's JavaScript, so the package is not imported."""
    spec = importlib.util.find_spec("plotly")
    if spec is not None and spec.origin is not None:
        path = Path(spec.origin).parent / "package_data" / "plotly.min.js"
        if path.is_file():
            return path.read_text("utf-8")
    raise UnsupportedError("--html needs plotly; install it, or this project's extra 'report'")


def _data(trace: Trace, summaries: list[Row], layout: Layout) -> Data:
    end = trace.end
    job = packed_job(trace.job, end, int(MOST_DATA_BYTES * _JOB_SHARE)) if trace.job else None
    places = _most_important(trace, summaries)
    views = _views(trace, places, layout, MOST_DATA_BYTES - len(job or ""))
    shown = [summary for _, summary in places[: len(views)]]
    overview = list(sections.overview(trace, summaries, layout))
    for summary in summaries[len(trace.histories) :][:MOST_VIEWS]:  # those with no blocks
        if summary["growth"]:
            overview += [f"{words.heading(summary)}:", *sections.paragraphs(summary, layout)]
    overview += sections.advice(summaries)
    killed = summaries[0]["killed"][:_MOST_DEATHS] if summaries else []
    return {
        "cutShort": trace.cut_short,
        "end": end // NS_PER_US,
        "message": " ".join(_messages(trace, len(views))),
        "ending": findings.ending(trace, summaries, shown),
        "findings": findings.of_the_job(trace, summaries),
        "growth": findings.largest_growth(summaries, shown),
        "deaths": [
            {
                "position": min(e["time"], end) // NS_PER_US,
                "label": f"{e['signal']}: pid {e['pid']}",
            }
            for e in killed
            if not (e["by_oom_killer"] and trace.cut_short)
        ],
        "overview": pack({"report": paragraph_data(overview)}),
        "job": job,
        "views": views,
    }


def _most_important(trace: Trace, summaries: list[Row]) -> list[tuple[History, Row]]:
    history_of = {id(row): each for row, each in zip(summaries, trace.histories, strict=False)}
    ordered = [row for row in sections.by_importance(summaries) if id(row) in history_of]
    return [(history_of[id(row)], row) for row in ordered[:MOST_VIEWS]]


def _views(
    trace: Trace, places: list[tuple[History, Row]], layout: Layout, nbytes: int
) -> list[Data]:
    """The first place gets at least half of the bytes, and whatever the others leave."""
    end = trace.end
    last_seen = {each["pid"]: sample.time for sample in trace.job for each in sample.processes}

    def view(history: History, summary: Row, room: int) -> Data:
        has_times = history.times is not None and bool(trace.job or end >= NS_PER_US)
        clock = Clock(history.times if has_times else None)
        ended = end if history.process == 0 else last_seen.get(history.pid, 0)
        packed = packed_view(history, summary, clock, layout, ended, room)
        return {"name": words.heading(summary), **packed}

    others = []
    weights = [math.sqrt(history.events + len(history.sizes) + 1) for history, _ in places]
    left = int(nbytes * min(0.5, 1 - weights[0] / sum(weights))) if places else 0
    spare = nbytes // 2 - left  # for those that exceed their share even with the least detail
    for index, place in enumerate(places[1:], start=1):
        packed = view(*place, int(max(left, 0) * weights[index] / sum(weights[index:])))
        size = len(json.dumps(packed))
        if size > left + spare:
            break
        others.append(packed)
        left, nbytes = left - size, nbytes - size
    return [view(*places[0], nbytes), *others] if places else []


def _messages(trace: Trace, views: int) -> list[str]:
    warnings = [
        *file_warnings(trace),
        *(text for each in trace.histories for text in each.warnings),
    ]
    messages = list(dict.fromkeys(warnings))[:_MOST_WARNINGS]
    if not trace.histories:
        messages.append("The trace has no blocks." if trace.job else "The trace is empty.")
    if omitted := len(trace.histories) - views:
        messages.append(f"There is no chart for {counted(omitted, 'smaller place')}; see --json.")
    return messages
