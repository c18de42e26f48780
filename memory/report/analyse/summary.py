"""The figures of the report as plain data, which is also what --json prints."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from typing import Any

import numpy as np

from memory.recording.origins import Origin
from memory.recording.owners import GROUPINGS, NO_MODULE, is_the_users
from memory.report.analyse import advice, ending, growth, heap
from memory.report.read.history import (
    Failure,
    History,
    Indices,
    JobSample,
    Mapped,
    Mask,
    Trace,
    empty_history,
    totals,
)

Row = dict[str, Any]
_RATES = ("bytes_per_step", "blocks_per_step", "bytes_per_second", "blocks_per_second")
_NOTABLE_LEAK = 0.05  # the share of the peak from which the advice is to fix it
_CLEAR = 0.8  # the share of a pile that a role or a module must have to be named


def summarize(trace: Trace) -> list[Row]:
    """One for each history, in their order. Then come the processes that have no blocks but grow.
    A job with no blocks at all gets one for its first process."""
    histories, names = list(trace.histories), trace.names()
    piles = heap.find(trace) if trace.place in (None, "cpu") else {}
    missing = [pid for pid in piles if all(each.pid != pid for each in histories)]
    if not histories and names:
        missing = list(dict.fromkeys([next(iter(names)), *missing]))
    histories += [empty_history("cpu", pid, names[pid]) for pid in missing]
    by_process: dict[int, list[History]] = defaultdict(list)
    for each in histories:
        by_process[each.process].append(each)
    rows = [
        _of_history(each, by_process[each.process], ending.fatal_refusal(trace, each))
        for each in histories
    ]
    for row in sorted(rows, key=lambda row: row["place"] != "cpu"):
        row["growth"] = sorted(row["growth"] + piles.pop(row["pid"], []), key=lambda r: -r["bytes"])
    leaks = sum(g["bytes"] for row in rows for g in row["growth"] if g["kind"] != "copy_on_write")
    largest = max((row["peak"]["bytes"] for row in rows), default=0)
    peak = job_peak(trace)
    is_leaking = leaks > _NOTABLE_LEAK * max(largest, peak.used if peak else 0)
    whole = {
        "cut_short": trace.cut_short,
        "ending": trace.ending,
        "status": trace.status,
        "killed": ending.deaths(trace),
        "job": job_summary(trace),
        "advice": [] if is_leaking else advice.advise(trace, peak),
    }
    warnings = file_warnings(trace)
    return [
        row | whole | {"warnings": warnings + history.warnings}
        for row, history in zip(rows, histories, strict=True)
    ]


def file_warnings(trace: Trace) -> list[str]:
    if not trace.error:
        return trace.warnings
    cause = os.strerror(trace.error) if trace.error < 1 << 31 else f"error {trace.error}"
    return [f"The recording stopped early: {cause}. What came later is missing.", *trace.warnings]


def job_peak(trace: Trace) -> JobSample | None:
    return trace.peak or max(trace.job, key=lambda s: (s.used, _resident(s)), default=None)


def job_summary(trace: Trace) -> Row | None:
    def plain(sample: JobSample) -> Row:
        fields = {key: value for key, value in sample._asdict().items() if key != "details"}
        return fields | {"resident": _resident(sample)}

    peak = job_peak(trace)
    return {"peak": plain(peak), "last": plain(trace.job[-1])} if peak and trace.job else None


def _resident(sample: JobSample) -> int:
    return sum(process["resident"] for process in sample.processes)


def _of_history(history: History, places: list[History], fatal: Failure | None) -> Row:
    allocated = history.allocated()
    event, before, at_the_end = int(allocated.argmax()) - 1, int(allocated[0]), int(allocated[-1])
    del allocated
    reserved = history.reserved[np.searchsorted(history.reserved_at, event, side="right") - 1]
    return {
        "place": history.place,
        "pid": history.pid,
        "process": history.name,
        "events": history.events + history.folded,
        "folded_events": history.folded,
        "dropped_events": history.dropped,
        "allocated_before": before,
        "peak": {
            "event": event if event >= 0 else None,
            "reserved": int(reserved),
            **holders(history, history.live_after(event), history.mapped_after(event)),
        },
        "peak_reserved": int(history.reserved.max()),
        "never_freed": holders(history, (history.born >= 0) & (history.died == history.events), []),
        "growth": _growth(history, places),
        "fragmentation": {
            "allocated": at_the_end,
            "reserved": int(history.reserved[-1]),
            "idle": history.idle,
            "stranded": int(history.gaps.sum()),
            "gaps": len(history.gaps),
            "largest_gap": int(history.gaps.max(initial=0)),
        },
        "failures": [
            {"bytes": each.size, "tag": each.origin.tag, "line": each.origin.line}
            | {"cause": each.cause, "limit": each.limit, "fatal": each is fatal}
            for each in history.failures
        ],
        "imports_only": bool(
            history.sizes.sum() < 1 << 20 and all(map(_is_import, history.origins))
        ),
    }


def _is_import(origin: Origin) -> bool:
    """Whether an installed package has made the block as it was imported."""
    inner = itertools.takewhile(lambda frame: not is_the_users(frame), origin.frames)
    return any(frame.file.startswith("<frozen importlib") for frame in inner)


def holders(history: History, blocks: Mask, mapped: list[Mapped]) -> Row:
    """Mapped parameters count in `by_role` and `by_module` alone."""
    shares = _by_origin(history, blocks)
    outside = [(Origin(module=each.module, role="parameters"), each.size) for each in mapped]
    return {
        "bytes": sum(size for _, size, _ in shares),
        "blocks": sum(count for _, _, count in shares),
        "mapped": sum(each.size for each in mapped),
        **{f"by_{grouping}": _rows(grouping, shares, outside) for grouping in GROUPINGS},
    }


def _by_origin(history: History, blocks: Mask | Indices) -> list[tuple[Origin, int, int]]:
    """Bytes and blocks for each origin, in the order in which the origins first appear."""
    used, first, group, counts = np.unique(
        history.origin_of[blocks], return_index=True, return_inverse=True, return_counts=True
    )
    sizes, order = totals(group, history.sizes[blocks], len(used)), np.argsort(first)
    origins = [history.origins[number] for number in used[order].tolist()]
    return list(zip(origins, sizes[order].tolist(), counts[order].tolist(), strict=True))


def _rows(
    grouping: str, shares: list[tuple[Origin, int, int]], outside: list[tuple[Origin, int]]
) -> list[Row]:
    has_mapped = grouping in ("module", "role")
    empty = {"bytes": 0, "blocks": 0} | ({"mapped": 0} if has_mapped else {})
    rows: dict[str, Row] = defaultdict(empty.copy)
    libraries: dict[str, dict[str, Row]] = defaultdict(dict)
    for origin, size, count in shares:
        row = rows[name := origin.name(grouping)]
        row["bytes"] += size
        row["blocks"] += count
        if grouping == "line" and origin.library:
            part = libraries[name].setdefault(origin.library, {"name": origin.library} | empty)
            part["bytes"] += size
            part["blocks"] += count
    for name, parts in libraries.items():
        ranked = sorted(parts.values(), key=lambda part: -part["bytes"])
        rows[name]["library"] = ranked[0]["name"]
        if len(ranked) > 1:
            rows[name]["libraries"] = ranked
    for origin, size in outside if has_mapped else ():
        row = rows[origin.name(grouping)]
        row["bytes"] += size
        row["mapped"] += size
    return sorted(({"name": name} | row for name, row in rows.items()), key=lambda r: -r["bytes"])


def _growth(history: History, places: list[History]) -> list[Row]:
    """A row for each of the user's lines, which may have a pile at several library lines."""
    piles: dict[str, list[growth.Pile]] = defaultdict(list)
    for pile in growth.find(history, places):
        piles[history.origins[history.origin_of[pile.blocks[0]]].line].append(pile)
    rows = []
    for own in piles.values():
        shares = _by_origin(history, np.concatenate([pile.blocks for pile in own]))
        (row,) = _rows("line", shares, [])
        row |= {"kind": "blocks", "estimated": False}
        for key in _RATES:
            rates = [rate for pile in own if (rate := getattr(pile, key)) is not None]
            row[key] = sum(rates) if rates else None
        for grouping in ("role", "module"):
            most = _rows(grouping, shares, [])[0]
            known = most["name"] not in ("other", NO_MODULE)
            row[grouping] = (
                most["name"] if known and most["bytes"] >= _CLEAR * row["bytes"] else None
            )
        rows.append(row)
    return sorted(rows, key=lambda row: -row["bytes"])
