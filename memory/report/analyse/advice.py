"""For a job that does not leak: what each remedy would take off its peak. All are estimates."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from memory.interface.kinds import HOST
from memory.report.analyse import heap
from memory.report.read.history import History, JobSample, Longs, Mask, Trace

Row = dict[str, Any]
_LEAST_SHARE, _LEAST_BYTES = 0.05, 16 << 20
_PACKING_SAVES = 0.7  # of a list of small objects, which take about three times their pickles
_LAYER = re.compile(r"(?:.*?\.)??\d+(?=\.|$)")  # a path as far as its first number
_SMALLEST_SPILLED = 1 << 20


def advise(trace: Trace, peak: JobSample | None) -> list[Row]:
    """Each has the `remedy`, the bytes that it `saves` and the `place`. The largest is first."""
    savings: Counter[tuple[str, str]] = Counter()
    wholes: Counter[str] = Counter()
    pids = {each["pid"] for each in peak.processes} if peak else None
    for history in trace.histories:
        if history.place == "disk" or (pids and history.pid not in pids):
            continue
        place = "host" if history.place in HOST else history.place
        wholes[place] += (own_peak := int(history.allocated().max()))
        if own_peak >= _LEAST_BYTES:
            for remedy, nbytes in _for_blocks(history, own_peak):
                savings[remedy, place] += nbytes
    if peak:
        wholes["host"] = peak.used
        savings["shared_list", "host"] = _for_shared_list(trace)
        savings["fewer_workers", "host"] = _for_workers(trace, peak)
    if not peak or trace.job[-1].spill:
        del savings["spill", "host"]
    return [
        {"remedy": remedy, "saves": nbytes, "place": place}
        for (remedy, place), nbytes in savings.most_common()
        if nbytes >= max(_LEAST_SHARE * wholes[place], _LEAST_BYTES)
    ]


def _for_blocks(history: History, peak: int) -> Iterator[tuple[str, int]]:
    """The first two work out the peak of the same events, with other sizes."""
    sizes = history.sizes
    scaling = _have_role(history, "activations", "batches", "temporaries")
    if scaling.any():
        yield "smaller_batch", peak - _peak(history, np.where(scaling, sizes // 2, sizes))
    if (recomputed := _peak_with_checkpoints(history)) is not None:
        yield "checkpointing", peak - recomputed
    if history.place == "cpu":
        top = history.live_after(int(history.allocated().argmax()) - 1)
        lasting = top & ~scaling & (history.died - history.born > history.events // 4)
        # Temporaries stay in RAM, and the job may be at its peak at another moment then.
        yield "spill", peak - _peak(history, sizes * ~(lasting & (sizes >= _SMALLEST_SPILLED)))


def _have_role(history: History, *roles: str) -> Mask:
    return np.array([each.role in roles for each in history.origins], np.bool_)[history.origin_of]


def _peak(history: History, sizes: Longs) -> int:
    return int(history.allocated(sizes).max())


def _peak_with_checkpoints(history: History) -> int | None:
    """Each numbered layer keeps only its output, and one layer at a time is computed again."""
    if not _have_role(history, "gradients").any():
        return None
    layers: dict[str, int] = {}
    found = (
        _LAYER.match(each.module) if each.role == "activations" else None
        for each in history.origins
    )
    numbers = [layers.setdefault(each[0], len(layers)) if each else -1 for each in found]
    if len(layers) < 2:
        return None
    layer_of = np.array(numbers, np.int32)[history.origin_of]
    saved = np.where(layer_of >= 0, history.sizes, 0)
    fullest = int(history.allocated(saved).argmax()) - 1
    live = np.flatnonzero(history.live_after(fullest) & (layer_of >= 0))
    each_layer = np.bincount(layer_of[live], weights=saved[live])
    outputs = sum(dict(zip(layer_of[live].tolist(), saved[live].tolist(), strict=True)).values())
    share = (outputs + each_layer.max(initial=0)) / max(each_layer.sum(), 1)
    return _peak(history, history.sizes - (saved * max(1 - share, 0)).astype(np.int64))


def _for_shared_list(trace: Trace) -> int:
    copied = sum(row["bytes"] for _, row in heap.copied_pages(trace))
    if not copied:
        return 0
    found = (heap.dataset_of(sample) for sample in trace.job)
    return int(copied + _PACKING_SAVES * max((each[1] for each in found if each), default=0))


def _for_workers(trace: Trace, peak: JobSample) -> int:
    """Half of them would go, each with the pages that it alone has, and its batches."""
    near = [each for each in trace.job if each.details and each.used >= 0.9 * peak.used]
    most = 0
    for sample in near:
        workers = [
            each["pid"] for each in sample.processes if each["name"].startswith(heap.LOADER_WORKER)
        ]
        own = sum(sample.details[pid].own for pid in workers if pid in sample.details)
        batches = sum(each["shared"] for each in sample.processes)
        most = max(most, (own + batches) * (len(workers) // 2) // max(len(workers), 1))
    return most
