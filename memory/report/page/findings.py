"""The tiles at the top of the page: how the run ended, the peak, and what piles up."""

from __future__ import annotations

from memory.interface.sizes import format_size
from memory.recording.owners import counted
from memory.report import sections, words
from memory.report.analyse.summary import Row
from memory.report.page.packing import Data
from memory.report.read.history import Trace

_MOST_DEATHS = 2


def _tile(tone: str, topic: str, figure: str, detail: str, target: Data | None = None) -> Data:
    """`target` is what a click shows: a `view`, its last `refusal`, or a `moment` and `band`."""
    return {"tone": tone, "topic": topic, "figure": figure, "detail": detail, "target": target}


def ending(trace: Trace, summaries: list[Row], shown: list[Row]) -> Data | None:
    """`shown` are the summaries that have a view."""
    end, job = words.duration(trace.end), summaries[0]["job"] if summaries else None
    if fatal := next(filter(sections.is_fatal, sections.by_importance(summaries)), None):
        last = fatal["failures"][-1]
        detail = f"On {words.heading(fatal)}, {words.refusal(last)}"
        view = next((at for at, each in enumerate(shown) if each is fatal), None)
        target = None if view is None else {"view": view, "refusal": True}
        return _tile(
            "alarm", "Ended out of memory", f"{_size(last['bytes'])} refused", detail, target
        )
    said = " ".join(f"{line[:1].upper()}{line[1:].removesuffix('.')}." for line in trace.ending)
    if trace.cut_short:
        detail = said or "The run was killed, or is still going."
        if job:
            detail += f" It last used {_used(job['last'])}."
        return _tile("alarm", "Cut short", f"after {end}", detail)
    if trace.status:
        return _tile(
            "alarm", "Failed", f"after {end}", said or f"Its exit status was {trace.status}."
        )
    if trace.status == 0:
        return _tile("", "Ended normally", f"after {end}", "Its exit status was 0.")
    return None


def of_the_job(trace: Trace, summaries: list[Row]) -> list[Data]:
    if not summaries or not (job := summaries[0]["job"]):
        return []
    tiles = []
    killed = [e for e in summaries[0]["killed"] if not (e["by_oom_killer"] and trace.cut_short)]
    if killed:
        detail = " ".join(map(words.death, killed[:_MOST_DEATHS]))
        tiles.append(_tile("alarm", "Killed", counted(len(killed), "process"), detail))
    if not (trace.cut_short and job["peak"]["used"] == job["last"]["used"]):
        peak = job["peak"]
        detail = (
            f"After {words.duration(peak['time'])}, with {_size(peak['resident'])} resident in "
            f"{counted(len(peak['processes']), 'process')}."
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


def handled_refusal(summary: Row) -> Data:
    last, count = summary["failures"][-1], len(summary["failures"])
    detail = f"The program went on after {words.refusal(last)}"
    detail += f" It was the last of {count:,} refusals." * (count > 1)
    figure = f"{_size(last['bytes'])} refused"
    return _tile("warning", "Refused, and handled", figure, detail, {"refusal": True})


def growth(summary: Row, target: Data | None) -> Data:
    row, *others = summary["growth"]
    figure = _size(row["bytes"])
    for unit in ("second", "step"):
        if rate := row[f"bytes_per_{unit}"]:
            figure = f"+{_size(round(rate))} per {unit}"
    held = words.estimate(row, row["bytes"])
    if row["kind"] == "blocks":
        detail = f"{row['name']} has piled up {held} in {counted(row['blocks'], 'block')}."
    elif row["kind"] == "copy_on_write":
        detail = f"The data is from {row['name']}. {words.COPIED}"
    else:
        detail = f"{row['name']} has piled up {held} of {words.KINDS[row['kind']]}."
    if row.get("kept_at"):
        detail += f" They are probably kept by {row['kept_at']}."
    if others:
        detail += f" The report below has {len(others):,} more."
    return _tile("warning", "Growth", figure, detail, target)


def largest_growth(summaries: list[Row], shown: list[Row]) -> list[Data]:
    """For the other views, where the reader would miss it."""
    growing = [each for each in summaries if each["growth"]]
    if not growing:
        return []
    most = max(growing, key=lambda each: each["growth"][0]["bytes"])
    target = next(({"view": at} for at, each in enumerate(shown) if each is most), None)
    return [growth(most, target) | {"topic": f"Growth on {words.heading(most)}"}]


def _size(nbytes: int) -> str:
    return format_size(nbytes).replace(" ", "\N{NO-BREAK SPACE}")


def _used(sample: Row) -> str:
    used, limit = _size(sample["used"]), sample["limit"]
    return f"{used}, {sample['used'] / limit:.0%} of its limit" if limit else used
