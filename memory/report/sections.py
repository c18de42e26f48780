"""The report in words and tables, for the terminal and the page alike."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Iterable

from memory.interface.sizes import format_size
from memory.recording.owners import NO_MODULE, NO_TAG
from memory.recording.spill_words import describe_spill
from memory.report.analyse.summary import Row, file_warnings, job_summary, summarize
from memory.report.read.history import Trace
from memory.report.table import Table

__all__ = ["Table", "cautions", "heading", "overview", "paragraphs", "sections", "summarize"]

ROWS = 10
OTHERS_IN_FULL = 3  # places of processes after the first
_TITLES = {"role": "Role", "module": "Module", "tag": "Tag", "line": "Source line"}
_UNKNOWN = {"role": "other", "module": NO_MODULE, "tag": NO_TAG}
_PARTS = {
    "resident": "Resident",
    "pool": "Pool",
    "shared": "Shared",
    "mapped_files": "Mapped files",
    "other": "Other",
    "allocated": "Allocated",
}


def sections(
    trace: Trace, summaries: list[Row], by: str | None = None
) -> Iterable[tuple[str | None, Iterable[str | Table]]]:
    """The whole text, as titles and what stands below them."""
    yield None, overview(trace)
    own = sum(history.process == trace.histories[0].process for history in trace.histories)
    others = sorted(summaries[own:], key=lambda summary: -_weight(summary))
    least = max(map(_weight, summaries), default=0) // 100
    notable = [s for s in others if _weight(s) >= least or s["growth"] or s["failures"]]
    shown = notable[:OTHERS_IN_FULL]
    for summary in summaries[:own] + shown:
        yield heading(summary), paragraphs(summary, by)
    if rest := [each for each in others if not any(each is other for other in shown)]:
        growing = sum(bool(summary["growth"]) for summary in rest)
        line = (
            f"{len(rest):,} more place(s) in {len({each['pid'] for each in rest}):,} process(es), "
            f"with peaks of up to {format_size(max(each['peak']['bytes'] for each in rest))}"
            f"{f'; {growing:,} of them grow' if growing else ''}. --json has them all."
        )
        yield None, [line]


def _weight(summary: Row) -> int:
    return int(summary["peak"]["bytes"] + summary["peak"]["mapped"])


def heading(summary: Row) -> str:
    if summary["pid"] is None:
        return str(summary["place"])
    return f"{summary['place']} in {summary['process']} (pid {summary['pid']})"


def cautions(trace: Trace) -> Iterable[str]:
    """How the run ended, if not normally, and all warnings."""
    if trace.cut_short:
        how = "" if trace.ending else ": it was killed, or is still going"
        yield f"The run was cut short{how}. {_last_event(trace)}"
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


def overview(trace: Trace) -> Iterable[str | Table]:
    """What concerns the whole file: the cautions, and the job at its peak."""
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
                for row in _shortened(rows, _PARTS)
            ],
        )
    if parts := [f"{format_size(n)} {key}" for key, n in peak["container"].items() if n]:
        yield f"Also in the container: {', '.join(parts).replace('_', ' ')}."
    if last != peak:
        yield f"When last seen, {_sample(last)}."
    if (spill := last["spill"]) and spill["total"]:
        yield f"It {describe_spill(spill)}."
        lines = spill["lines"].items()
        yield Table(("Spilled", "Source line"), [(format_size(n), line) for line, n in lines])


def _last_event(trace: Trace) -> str:
    if trace.last_event is None:
        return "It has no events."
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
        f"resident in {len(sample['processes']):,} process(es)"
    )


def paragraphs(summary: Row, by: str | None = None) -> Iterable[str | Table]:
    """One place of one process. `by` chooses one of the tables."""
    peak, left, end = summary["peak"], summary["never_freed"], summary["fragmentation"]
    if summary["dropped_events"]:
        yield (
            f"The ring dropped the oldest {summary['dropped_events']:,} events, so an earlier "
            "peak may be missing. Record with a larger max_events."
        )
    if summary["failures"]:
        last = summary["failures"][-1]
        tag = "" if last["tag"] == NO_TAG else f" under the tag {last['tag']}"
        yield (
            f"Out of memory {len(summary['failures'])} time(s), last when asking for "
            f"{format_size(last['bytes'])}{tag} at {last['line']}."
        )
    if summary["growth"]:
        yield "Growth: the blocks of these lines pile up. Look for what keeps their results."
        yield _growth_table(summary["growth"])
    yield (
        f"Peak: {format_size(peak['bytes'])} ({peak['bytes']:,} bytes) in {peak['blocks']:,} "
        f"blocks, with {format_size(peak['reserved'])} reserved. "
        f"{format_size(summary['allocated_before'])} was live before the first of "
        f"{summary['events']:,} events."
    )
    if peak["mapped"]:
        yield (
            f"Besides, {format_size(peak['mapped'])} of parameters lie outside the pool, as in a "
            "mapped file. They count by role and by module."
        )
    yield from _tables(peak, by)
    yield (
        f"Never freed: {format_size(left['bytes'])} in {left['blocks']:,} blocks that were "
        "allocated while recording."
    )
    yield from _tables(left, by)
    yield (
        f"Fragmentation at the end: of {format_size(end['reserved'])} reserved, "
        f"{format_size(end['allocated'])} is allocated, {format_size(end['idle'])} is in idle "
        f"segments, and {format_size(end['stranded'])} lies in {end['gaps']:,} gaps beside live "
        f"blocks, the largest {format_size(end['largest_gap'])}."
    )


def _tables(holders: Row, by: str | None) -> Iterable[Table]:
    whole = {"role": holders["mapped"], "module": holders["mapped"]}
    for grouping in [by] if by else _TITLES:
        rows = holders[f"by_{grouping}"]
        if not rows or (not by and [row["name"] for row in rows] == [_UNKNOWN.get(grouping)]):
            continue
        total = holders["bytes"] + whole.get(grouping, 0) or 1
        yield Table(
            ("Size", "Share", "Blocks", _TITLES[grouping]),
            [
                (
                    format_size(row["bytes"]),
                    f"{row['bytes'] / total:.0%}",
                    f"{row['blocks']:,}",
                    _name(row),
                )
                for row in _shortened(rows, ("bytes", "blocks"))
            ],
        )


def _growth_table(rows: list[Row]) -> Table:
    units = [u for u in ("step", "second") if any(row[f"bytes_per_{u}"] for row in rows)]
    return Table(
        ("Held", "Blocks", *(f"Per {unit}" for unit in units), "Source line"),
        [
            (
                format_size(row["bytes"]),
                f"{row['blocks']:,}",
                *(_rate(row, unit) for unit in units),
                _name(row),
            )
            for row in _shortened(rows, ("bytes", "blocks"))
        ],
    )


def _rate(row: Row, unit: str) -> str:
    if (nbytes := row.get(f"bytes_per_{unit}")) is None:
        return ""
    blocks = row[f"blocks_per_{unit}"]
    count = f"{blocks:,.0f}" if blocks >= 100 else f"{blocks:.3g}"
    return f"{format_size(round(nbytes))} in {count} block{'s' * (count != '1')}"


def _name(row: Row) -> str:
    notes = [row[key] for key in ("role", "module") if row.get(key)]
    if row.get("mapped"):
        notes.append(f"{format_size(row['mapped'])} mapped")
    library = f", through {row['library']}" if row.get("library") else ""
    return f"{row['name']}{library}" + (f" ({', '.join(notes)})" if notes else "")


def _shortened(rows: list[Row], summed: Iterable[str]) -> list[Row]:
    if not (rest := rows[ROWS:]):
        return rows
    sums = {key: sum(row[key] for row in rest) for key in summed}
    return [*rows[:ROWS], {"name": f"({len(rest)} more)", **sums}]
