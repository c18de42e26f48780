"""Growth outside our blocks: Python objects, native libraries, and pages that forks copy.

The first two come from the sites that a process has sampled, and so are estimates. What no site
explains is put down to the process. A process's clock runs only while it does something.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from memory.recording.origins import Origin
from memory.report.analyse import loops, trend
from memory.report.analyse.growth import FEWEST_STEPS
from memory.report.read.history import Detail, JobSample, Longs, Site, Trace, plausible

Row = dict[str, Any]
NO_LINE, LOADER_WORKER = "(no line)", "loader worker"
_LEAST_FOR_A_KEEPER = 128 << 10
_LEAST_FOR_A_LINE, _LEAST_FOR_A_PROCESS = 6 << 20, 16 << 20  # gained in the last two thirds
_LEAST_COPIED, _LEAST_COPIED_UNEXPLAINED = 24 << 20, 128 << 20
_COLLECTOR_COPIES = 64 << 20  # with torch imported, it takes about 45 MiB
_SHORTEST_RUN, _SHORT_RUN, _LEAVING = 400_000_000, 3 * 10**9, 250_000_000  # nanoseconds


def find(trace: Trace) -> dict[int, list[Row]]:
    """By pid."""
    lives: dict[int, list[JobSample]] = defaultdict(list)
    for sample in trace.job:
        for pid in sample.details:
            lives[pid].append(sample)
    steps = {history.pid: history.step_times for history in trace.histories}
    found = {
        pid: list(_Life(pid, samples, steps.get(pid)).growth(trace.end))
        for pid, samples in lives.items()
        if len(samples) > FEWEST_STEPS
    }
    _drop_tasks(found, lives, trace.names())
    for history in trace.histories:  # autograd's graph grows for as long as a pass lasts
        if history.pid in found:
            rows = found[history.pid]
            rows[:] = [row for row in rows if not loops.ran_in_one_pass(history, row["name"])]
    for pid, row in copied_pages(trace):
        found.setdefault(pid, []).append(row)
    return {pid: rows for pid, rows in found.items() if rows}


def _drop_tasks(
    found: dict[int, list[Row]], lives: dict[int, list[JobSample]], names: dict[int, str]
) -> None:
    """What one worker after another builds, and takes along as it ends, does not pile up. A
    loader's workers are no such case, since an epoch can be of any length."""
    by_line = defaultdict(list)
    for pid, rows in found.items():
        for row in rows if not names[pid].startswith(LOADER_WORKER) else ():
            by_line[row["name"]].append(pid)
    for line, pids in by_line.items():
        if min(lives[pid][-1].time for pid in pids) < max(lives[pid][0].time for pid in pids):
            for pid in pids:
                found[pid] = [row for row in found[pid] if row["name"] != line]


def _row(kind: str, origin: Origin | None, nbytes: int, estimated: bool) -> Row:
    row: Row = {"kind": kind, "name": origin.line if origin and origin.frames else NO_LINE}
    if origin and origin.library:
        row["library"] = origin.library
    unknown = "blocks", "bytes_per_step", "blocks_per_step", "bytes_per_second", "blocks_per_second"
    return (
        row
        | {"bytes": nbytes, "estimated": estimated}
        | dict.fromkeys((*unknown, "role", "module"))
    )


class _Life:
    """One process's samples, from the end of its set-up."""

    def __init__(self, pid: int, samples: list[JobSample], steps: Longs | None) -> None:
        self._steps = steps if steps is not None and len(steps) >= FEWEST_STEPS else None
        details, times = [each.details[pid] for each in samples], [each.time for each in samples]
        if self._steps is not None:
            first = min(int(np.searchsorted(times, self._steps[0])), len(times) - 1)
        else:
            imports = plausible([_of_kind(each, "imports") for each in details])
            first = int(np.argmax(imports >= 0.95 * imports.max()))
        self._details, self._times = details[first:], plausible(times[first:])
        busy = np.maximum.accumulate(plausible([each.busy for each in self._details]))
        changes = np.flatnonzero(np.diff(busy, prepend=-1))
        self._work = np.interp(self._times, self._times[changes], busy[changes])

    def growth(self, end_of_job: int) -> Iterator[Row]:
        heap = plausible([each.heap for each in self._details])
        sites: dict[Site, Longs] = defaultdict(lambda: np.zeros(len(heap), np.int64))
        for at, detail in enumerate(self._details):
            for site, nbytes in detail.sites.items():
                sites[site][at] = min(max(nbytes, 0), 1 << 50)
        lines: dict[tuple[str, str], list[Site]] = defaultdict(list)
        for site in sorted(sites, key=lambda site: -sites[site].max()):
            if site.kind in ("python", "native"):
                lines[site.kind, site.origin.line].append(site)
        rising = [s for s in sites if s.is_storage and self._rise(sites[s], _LEAST_FOR_A_KEEPER)]
        keeper = max(rising, key=lambda site: sites[site].max(), default=None)
        explained = 0
        for (kind, _), own in lines.items():
            level = np.sum([sites[site] for site in own], axis=0)
            # Memory that was never written takes no room, and a free may go round the hooks.
            if level.max() > 2 * heap.max() or not (found := self._rise(level, _LEAST_FOR_A_LINE)):
                continue
            explained += found[1].gain
            row = _row(kind, own[0].origin, int(level.max()), True) | self._rates(level, *found)
            is_of_objects = kind == "python" and not own[0].is_storage
            if keeper and is_of_objects and not any(site in rising for site in own):
                row["kept_at"] = keeper.origin.line
            yield row
        # A program that is not Python, such as a compiler, may well grow until its work is done.
        is_there = self._times[-1] >= end_of_job - max(end_of_job // 10, 10**9)
        found = self._rise(heap, _LEAST_FOR_A_PROCESS) if is_there or sites else None
        if found and found[1].gain > 2 * explained:
            # What came before the last two thirds may be set-up, and is taken to be like them.
            nbytes = min(int(heap.max() - heap[0]), (found[1].gain - explained) * 3 // 2)
            yield _row("native", None, nbytes, False) | self._rates(heap, *found)

    def _rise(self, level: Longs, least: int) -> tuple[Longs, trend.Rise] | None:
        """The samples that cut the work into slices, and the rise over them."""
        if level.max() < least:
            return None
        # As it leaves, a program stops adding to its pile, and may free it.
        work, top = self._work, int(level.argmax())
        end = int(np.flatnonzero(level >= 0.9 * level[top])[-1])
        if work[-1] - work[end] > _LEAVING + (work[end] - work[0]) / 4:
            return None
        end = max(top, int(np.searchsorted(work[: end + 1], work[end] - _LEAVING)))
        if work[end] - work[0] < _SHORTEST_RUN:
            return None
        moments = np.linspace(work[0], work[end], min(trend.SLICES, end) + 1)
        at = np.append(np.searchsorted(work, moments[:-1]), end)
        rise = trend.find_rise(level[at])
        if rise is None or rise.gain < least:
            return None
        # With no steps, what begins in a short run's second half is likely its last stage.
        is_short = self._steps is None and work[end] - work[0] < _SHORT_RUN
        return None if is_short and rise.began > 0.5 else (at, rise)

    def _rates(self, level: Longs, at: Longs, rise: trend.Rise) -> Row:
        steps = None if self._steps is None else np.searchsorted(self._steps, self._times[at])
        per_nanosecond = trend.rate(level[at], self._times[at], rise)
        return {
            "bytes_per_second": per_nanosecond and per_nanosecond * 1e9,
            "bytes_per_step": trend.rate(level[at], steps, rise),
        }


def copied_pages(trace: Trace) -> Iterator[tuple[int, Row]]:
    """For each fork, at the moment when they had copied the most."""
    sample = max(trace.job, key=lambda s: sum(d.copied for d in s.details.values()), default=None)
    if sample is None:
        return
    data = dataset_of(sample)
    for pid, detail in sample.details.items():
        if data and _LEAST_COPIED <= detail.copied <= _most_copied_for(data[1]):
            yield pid, _row("copy_on_write", data[0], detail.copied, False)
        elif detail.copied >= _LEAST_COPIED_UNEXPLAINED:
            yield pid, _row("copy_on_write", None, detail.copied, False)


def _most_copied_for(nbytes: int) -> int:
    """A fork's collector copies the objects of imports too. Little data is not blamed for those."""
    return nbytes + max(nbytes, _COLLECTOR_COPIES if nbytes >= _LEAST_COPIED else 0)


def dataset_of(sample: JobSample) -> tuple[Origin, int] | None:
    """The line that holds the most Python objects in a parent, and the bytes of all its objects."""
    parents = (each for each in sample.details.values() if each.copied < _LEAST_COPIED)
    parent = max(parents, key=lambda each: _of_kind(each, "python"), default=None)
    if parent is None or not (nbytes := _of_kind(parent, "python")):
        return None
    sites = (site for site in parent.sites if site.kind == "python")
    return max(sites, key=parent.sites.__getitem__).origin, nbytes


def _of_kind(detail: Detail, kind: str) -> int:
    return sum(nbytes for site, nbytes in detail.sites.items() if site.kind == kind)
