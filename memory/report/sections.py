"""The report in words and tables, for the terminal and the page alike."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterable

from memory.interface.sizes import format_size
from memory.recording.owners import counted
from memory.recording.spill_words import describe_spill
from memory.report import holders, words
from memory.report.analyse.summary import Row, file_warnings, job_summary
from memory.report.holders import Layout
from memory.report.read.history import Trace
from memory.report.table import Table

Section = tuple[str | None, Iterable[str | Table]]  # a title, and what stands below it
_IN_FULL = 4  # places
_MOST_DEATHS = 5
_PLAIN = Layout()
_TERMS = (
    "Used is what a container counts against its limit. Resident is what lies in RAM, with the "
    "pages of files, which the system can drop."
)
_PARTS = {
    "resident": "Resident",
    "pool": "Pool",
    "shared": "Shared",
    "mapped_files": "Mapped files",
    "other": "Other",
    "allocated": "Allocated",
}


def sections(trace: Trace, summaries: list[Row], layout: Layout = _PLAIN) -> Iterable[Section]:
    """The whole text."""
    yield None, overview(trace, summaries, layout)
    least = max(map(weight, summaries), default=0) // 100
    notable = [
        each
        for each in by_importance(summaries)
        if each["growth"] or each["failures"] or (weight(each) >= least and not _is_empty(each))
    ]
    if trace.is_summary:
        yield None, ["A summary has no blocks and no lines. `run --record` gives those."]
        return
    if not notable:
        others = " No other memory was seen to pile up." if trace.job else ""
        yield None, [f"Nothing was allocated in tensors, arrays or Buffers.{others}"]
    shown = notable[:_IN_FULL]
    for summary in shown:
        yield words.heading(summary), paragraphs(summary, layout)
    if shown and (
        rest := [each for each in summaries if not any(each is other for other in shown)]
    ):
        growing = sum(bool(summary["growth"]) for summary in rest)
        line = (
            f"{counted(len(rest), 'more place')} in "
            f"{counted(len({each['pid'] for each in rest}), 'process')}, "
            f"with peaks of up to {format_size(max(each['peak']['bytes'] for each in rest))}"
            f"{f'; growth in {growing:,}' if growing else ''}. --json has them all."
        )
        yield None, [line]
    yield None, advice(summaries)


def weight(summary: Row) -> int:
    return int(summary["peak"]["bytes"] + summary["peak"]["mapped"])


def _is_empty(summary: Row) -> bool:
    return bool(summary["imports_only"] and not summary["peak"]["mapped"])


def is_fatal(summary: Row) -> bool:
    return bool(summary["failures"] and summary["failures"][-1]["fatal"])


def by_importance(summaries: list[Row]) -> list[Row]:
    """The refusal that ended the run, the largest growth, other refusals, and the largest peak."""

    def importance(summary: Row) -> tuple[bool, int, bool, int]:
        growth = summary["growth"][0]["bytes"] if summary["growth"] else 0
        return is_fatal(summary), growth, bool(summary["failures"]), weight(summary)

    return sorted(summaries, key=importance, reverse=True)


def advice(summaries: list[Row]) -> Iterable[str | Table]:
    if not summaries or not (rows := summaries[0]["advice"]):
        return
    yield "If the job is too large, each of these alone would lower its peak by about this much."
    yield Table(
        ("Saves", "On", "Remedy"),
        [(format_size(r["saves"]), r["place"], words.REMEDIES[r["remedy"]]) for r in rows],
    )


def cautions(trace: Trace) -> Iterable[str]:
    """How the run ended, if not normally, and all warnings."""
    if trace.cut_short:
        how = "" if trace.ending else ": it was killed, or is still going"
        yield f"The run was cut short{how}. {_last_event(trace)}".rstrip()
    yield from (f"{line[:1].upper()}{line[1:].removesuffix('.')}." for line in trace.ending)
    if folded := sum(history.folded for history in trace.histories):
        yield (
            f"{folded:,} old events were folded away. The peaks, and the blocks that lived long, "
            "are exact; the short-lived blocks between the peaks are missing."
        )
    if trace.left_out:
        yield f"{trace.left_out:,} small processes that ended early in the run were left out."
    yield from file_warnings(trace)
    for history in trace.histories:
        yield from history.warnings


def overview(trace: Trace, summaries: list[Row], layout: Layout = _PLAIN) -> Iterable[str | Table]:
    """What concerns the whole file: how the run ended, the cautions, and the job at its peak."""
    for summary in list(filter(is_fatal, summaries))[:_MOST_DEATHS]:
        why = words.refusal(summary["failures"][-1])
        yield f"The run ended out of memory on {words.heading(summary)}, {why}"
    killed = summaries[0]["killed"] if summaries else []
    yield from [words.death(each) for each in killed if not each["by_oom_killer"]][:_MOST_DEATHS]
    yield from cautions(trace)
    if (job := job_summary(trace)) is None:
        return
    peak, last = job["peak"], job["last"]
    yield f"The job at its peak, {_sample(peak)}."
    rows = sorted(peak["processes"], key=lambda process: -process["resident"])
    rows = [row | {"name": f"{row['name']} (pid {row['pid']})"} for row in rows]
    if rows:
        yield Table(
            (*_PARTS.values(), "Process"),
            [
                (*(format_size(row[part]) for part in _PARTS), row["name"])
                for row in holders.shortened(rows, _PARTS, layout.top)
            ],
        )
    yield from words.container(peak["container"])
    if last != peak:
        yield f"When last seen, {_sample(last)}."
    yield _TERMS
    if (spill := last["spill"]) and spill["total"]:
        yield f"It {describe_spill(spill)}."
        lines = spill["lines"].items()
        yield Table(("Spilled", "Source line"), [(format_size(n), line) for line, n in lines])


def _last_event(trace: Trace) -> str:
    if trace.last_event is None:
        return "" if trace.job else "It has no events."
    date = ""
    with contextlib.suppress(OverflowError, ValueError, OSError):
        moment = datetime.datetime.fromtimestamp(((trace.start or 0) + trace.last_event) / 1e9)
        date = f", at {moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    return f"Its last event was {trace.last_event / 1e9:,.2f} s in{date}."


def _sample(sample: Row) -> str:
    used = f"{format_size(sample['used'])} used"
    if limit := sample["limit"]:
        used += f" of a limit of {format_size(limit)} ({sample['used'] / limit:.0%})"
    return (
        f"{sample['time'] / 1e9:,.2f} s in: {used}, with {format_size(sample['resident'])} "
        f"resident in {counted(len(sample['processes']), 'process')}"
    )


def paragraphs(summary: Row, layout: Layout = _PLAIN) -> Iterable[str | Table]:
    """One place of one process."""
    if summary["dropped_events"]:
        yield (
            f"The ring dropped the oldest {counted(summary['dropped_events'], 'event')}, so an "
            "earlier peak may be missing. Record with a larger max_events."
        )
    if failures := summary["failures"]:
        often = f"{len(failures):,} times, last when" if len(failures) > 1 else "once, when"
        went_on = "" if is_fatal(summary) else " The program went on."
        yield f"Out of memory {often} {words.refusal(failures[-1])}{went_on}"
    if growth := summary["growth"]:
        kinds = {row["kind"] for row in growth}
        if kinds != {"copy_on_write"}:
            yield "Growth: the memory of these lines piles up. Look for what keeps their results."
        if "copy_on_write" in kinds:
            yield words.COPIED
        yield holders.growth_table(growth, layout.top)
    if not _is_empty(summary):
        yield from _blocks(summary, layout)


def _blocks(summary: Row, layout: Layout) -> Iterable[str | Table]:
    peak, left, end = summary["peak"], summary["never_freed"], summary["fragmentation"]
    yield (
        f"Peak: {format_size(peak['bytes'])} ({counted(peak['bytes'], 'byte')}) in "
        f"{counted(peak['blocks'], 'block')}, with {format_size(peak['reserved'])} reserved, which "
        f"includes the allocator's cache. {format_size(summary['allocated_before'])} was live "
        f"before the first of {counted(summary['events'], 'event')}."
    )
    if peak["mapped"]:
        yield (
            f"Besides, {format_size(peak['mapped'])} of parameters lie outside the pool, as in a "
            "mapped file."
        )
    yield from holders.tables(peak, layout)
    yield (
        f"Never freed: {format_size(left['bytes'])} in {counted(left['blocks'], 'block')} "
        "allocated while recording."
    )
    yield from holders.tables(left, layout)
    yield (
        f"Fragmentation at the end: of {format_size(end['reserved'])} reserved, "
        f"{format_size(end['allocated'])} is allocated, {format_size(end['idle'])} is in idle "
        f"segments, and {format_size(end['stranded'])} lies in {counted(end['gaps'], 'gap')} "
        f"beside live blocks, the largest {format_size(end['largest_gap'])}."
    )
