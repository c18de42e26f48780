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
from memory.report import sections
from memory.report.analyse.summary import Row, file_warnings, job_summary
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
_MOST_WARNINGS = 5
_SCRIPTS = ("text", "data", "colors", "chart", "blocks", "report", "main")


def render(title: str, trace: Trace, summaries: list[Row]) -> str:
    """`summaries` has one for each of the trace's histories."""
    parts = _fixed_parts()
    # Without "<", nothing in the data can end its script element.
    data = json.dumps(_data(trace, summaries)).replace("<", "\\u003c")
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


def _data(trace: Trace, summaries: list[Row]) -> Data:
    end = max(trace.last_event or 0, trace.job[-1].time if trace.job else 0)
    job = packed_job(trace.job, end, int(MOST_DATA_BYTES * _JOB_SHARE)) if trace.job else None
    places = _most_important(trace, summaries)
    views = _views(trace, places, end, MOST_DATA_BYTES - len(job or ""))
    shown = [summary for _, summary in places[: len(views)]]
    tiles = findings.of_the_run(trace, job_summary(trace), end)
    return {
        "cutShort": trace.cut_short,
        "end": end // NS_PER_US,
        "message": " ".join(_messages(trace, len(views))),
        "findings": tiles + findings.largest_growth(shown),
        "overview": pack({"report": paragraph_data(sections.overview(trace))}),
        "job": job,
        "views": views,
    }


def _most_important(trace: Trace, summaries: list[Row]) -> list[tuple[History, Row]]:
    """The largest place, then those with a refusal or growth, then the others by size."""

    def size(place: tuple[History, Row]) -> int:
        return int(place[1]["peak"]["bytes"] + place[1]["peak"]["mapped"])

    places = sorted(zip(trace.histories, summaries, strict=True), key=size, reverse=True)
    places[1:] = sorted(places[1:], key=lambda place: not (place[0].failures or place[1]["growth"]))
    return places[:MOST_VIEWS]


def _views(trace: Trace, places: list[tuple[History, Row]], end: int, nbytes: int) -> list[Data]:
    """The first place gets at least half of the bytes, and whatever the others leave."""
    last_seen = {each["pid"]: sample.time for sample in trace.job for each in sample.processes}

    def view(history: History, summary: Row, room: int) -> Data:
        has_times = history.times is not None and bool(trace.job or end >= NS_PER_US)
        clock = Clock(history.times if has_times else None)
        ended = end if history.process == 0 else last_seen.get(history.pid, 0)
        packed = packed_view(history, summary, clock, ended, room)
        return {"name": sections.heading(summary), **packed}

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
        messages.append(f"{omitted:,} smaller place(s) have no chart here; --json has them all.")
    return messages
