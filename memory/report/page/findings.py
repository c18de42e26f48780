"""The tiles at the top of the page: how the run ended, the peak, and what piles up."""

from __future__ import annotations

from memory.interface.sizes import format_size
from memory.report import sections
from memory.report.analyse.summary import Row
from memory.report.page.packing import Data
from memory.report.read.history import Trace


def _tile(tone: str, topic: str, figure: str, detail: str, target: Data | None = None) -> Data:
    """`target` is what a click shows: a `view`, or a `moment` with its `grouping` and `band`."""
    return {"tone": tone, "topic": topic, "figure": figure, "detail": detail, "target": target}


def of_the_run(trace: Trace, job: Row | None, end: int) -> list[Data]:
    tiles = []
    if trace.cut_short:
        detail = "The run was killed, or is still going."
        if job:
            detail += f" It last used {_used(job['last'])}."
        tiles.append(_tile("alarm", "Cut short", f"after {_duration(end)}", detail))
    if job and not (trace.cut_short and job["peak"]["used"] == job["last"]["used"]):
        peak, count = job["peak"], len(job["peak"]["processes"])
        detail = (
            f"After {_duration(peak['time'])}, with {_size(peak['resident'])} resident in "
            f"{count:,} process{'es' * (count != 1)}."
        )
        tiles.append(_tile("", "The job's peak use", _used(peak), detail))
    return tiles


def peak(summary: Row, grouping: str, moment: int) -> Data:
    held = summary["peak"]
    whole = sum(row["bytes"] for row in held[f"by_{grouping}"]) or 1
    rows = held[f"by_{grouping}"][: 3 if grouping == "role" else 1]
    shares = ", ".join(f"{row['bytes'] / whole:.0%} {row['name']}" for row in rows)
    detail = f"{shares}. " * bool(shares) + f"{_size(held['reserved'])} reserved."
    target = {"grouping": grouping, "moment": moment}
    return _tile("", f"Peak on {summary['place']}", _size(held["bytes"]), detail, target)


def refusal(summary: Row, moment: int) -> Data:
    last, count = summary["failures"][-1], len(summary["failures"])
    detail = f"Asked for at {last['line']}"
    detail += f", the last of {count:,} refusals." if count > 1 else "."
    figure = f"{_size(last['bytes'])} refused"
    return _tile("alarm", "Out of memory", figure, detail, {"moment": moment})


def growth(summary: Row, target: Data) -> Data:
    row, *others = summary["growth"]
    figure = _size(row["bytes"])
    for unit in ("second", "step"):
        if rate := row[f"bytes_per_{unit}"]:
            figure = f"+{_size(round(rate))} per {unit}"
    detail = f"{row['name']} has piled up {_size(row['bytes'])} in {row['blocks']:,} blocks."
    if others:
        detail += f" The report below has {len(others):,} more."
    return _tile("warning", "Growth", figure, detail, target)


def largest_growth(summaries: list[Row]) -> list[Data]:
    """Points to that view from the others, where the reader would miss it."""
    growing = [view for view, summary in enumerate(summaries) if summary["growth"]]
    if not growing:
        return []
    view = max(growing, key=lambda view: summaries[view]["growth"][0]["bytes"])
    topic = f"Growth on {sections.heading(summaries[view])}"
    return [growth(summaries[view], {"view": view}) | {"topic": topic}]


def _size(nbytes: int) -> str:
    return format_size(nbytes).replace(" ", "\N{NO-BREAK SPACE}")


def _used(sample: Row) -> str:
    used, limit = _size(sample["used"]), sample["limit"]
    return f"{used}, {sample['used'] / limit:.0%} of its limit" if limit else used


def _duration(nanoseconds: int) -> str:
    if nanoseconds < 120e9:
        return f"{nanoseconds / 1e9:.2f} s"
    hours, seconds = divmod(round(nanoseconds / 1e9), 3600)
    return f"{hours}h " * bool(hours) + f"{seconds // 60}m {seconds % 60:02}s"
