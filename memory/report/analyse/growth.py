"""Finds the source lines whose blocks pile up as a run goes on.

The run is cut into slices, at optimizer steps if it has them. A line's level in a slice is the
number of its blocks that live through all of that slice, which leaves its temporaries out. The line
grows if that level has risen in each of the last slices, and is not levelling off.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memory.recording.origins import Origin
from memory.report.read import roles
from memory.report.read.history import History, Indices, Longs, Mask, totals

_SLICES = 8
_FEWEST_STEPS = 4
_RISES = 4  # in a row, up to the end
_SLOWEST_END = 0.3  # the last rise, over the mean one
_LONG_TAIL = 4  # what follows the last step is a run of its own if it is as long as so many steps
_FEWEST_REPEATS = 3  # without steps: blocks for each distinct stack and module
_Bounds = NDArray[np.int8]


class Pile(NamedTuple):
    """What one pair of a user's line and a library's line keeps."""

    blocks: Indices
    bytes_per_step: float | None
    blocks_per_step: float | None
    bytes_per_second: float | None
    blocks_per_second: float | None


def find(history: History) -> list[Pile]:
    births = history.born[history.born >= 0]
    if len(births) < _FEWEST_STEPS:
        return []
    lines, piles = _Lines(history), {}
    first, last = int(births[0]), int(births[-1])
    times = history.times
    if times is not None and len(history.step_times):
        steps = np.searchsorted(times, history.step_times, side="right") - 1
        if len(steps) >= _FEWEST_STEPS:
            chosen = _evenly(len(steps))
            piles = lines.piles(steps[chosen], history.step_times[chosen], chosen)
        in_steps = int(np.searchsorted(births, steps[-1], side="right"))
        per_step = (in_steps + history.folded / 2) / len(steps)
        if (births := births[in_steps:]).size <= _LONG_TAIL * max(per_step, 1):
            return list(piles.values())
        first = int(births[0])
    # Set-up may take most of the allocations or most of the time, so slice by each.
    slicings = [births[_evenly(len(births))].astype(np.int64)]
    if times is not None and times[last] > times[first]:
        moments = np.linspace(times[first], times[last], _SLICES + 1).astype(np.int64)
        slicings.append((np.searchsorted(times, moments, side="right") - 1).clip(first, last))
        if history.folded:  # then most allocations that are left are from the very end
            del slicings[0]
    if len(births) > _RISES + 1:
        for bounds in slicings:
            found = lines.piles(bounds, None if times is None else times[bounds], None)
            piles = {
                line: pile for line, pile in found.items() if _repeats(history, pile, slicings)
            } | piles
    return list(piles.values())


def _evenly(count: int) -> Longs:
    return np.linspace(0, count - 1, min(count, _SLICES + 1)).round().astype(np.int64)


def _repeats(history: History, pile: Pile, slicings: list[Longs]) -> bool:
    """Without steps, a model's construction or a single pass could be taken for a loop.

    The pile must also keep growing at the end by every slicing, not only by the one that found it.
    """
    used, counts = np.unique(history.origin_of[pile.blocks], return_counts=True)
    origins = [history.origins[number] for number in used.tolist()]
    built = counts[list(map(_builds_a_model, origins))].sum()
    born = history.born[pile.blocks]
    return bool(
        len(pile.blocks) >= _FEWEST_REPEATS * len({(each.stack, each.module) for each in origins})
        and 2 * built < len(pile.blocks)
        and 2 * _replacing(history, pile.blocks) < len(pile.blocks)
        and all(
            (born > bounds[-3]).mean() >= _SLOWEST_END * 2 / (len(bounds) - 1)
            for bounds in slicings
        )
    )


def _replacing(history: History, blocks: Indices) -> int:
    """How many took the place of an older block of their size, as a step's new state does."""
    first, last = history.born[blocks].min(), history.born[blocks].max()
    gone = np.sort(
        history.sizes[(history.born < first) & (history.died > first) & (history.died <= last)]
    )
    sizes, counts = np.unique(history.sizes[blocks], return_counts=True)
    alike = np.searchsorted(gone, sizes, side="right") - np.searchsorted(gone, sizes)
    return int(np.minimum(alike, counts).sum())


def _builds_a_model(origin: Origin) -> bool:
    return (
        origin.role in ("parameters", "gradients", "optimizer")
        or roles.phase_of(origin.stack) == roles.Phase.BACKWARD
        or any(
            "torch/nn/" in frame.file and frame.function in ("__init__", "_apply")
            for frame in origin.frames
        )
    )


class _Lines:
    def __init__(self, history: History) -> None:
        self._history = history
        pairs: dict[tuple[str, str], int] = {}
        numbers = [pairs.setdefault(origin.stack.lines, len(pairs)) for origin in history.origins]
        self._count = len(pairs)
        self._line_of: Indices = np.array(numbers, np.int32)[history.origin_of]
        newest = np.full(self._count, -1, np.int32)
        np.maximum.at(newest, self._line_of, history.born)
        # A block that outlives its line's last allocation counts as kept, since a program that
        # ends normally frees its pile too.
        self._kept: Mask = history.died > newest[self._line_of]

    def piles(self, bounds: Longs, times: Longs | None, steps: Longs | None) -> dict[int, Pile]:
        """The slices lie between the events `bounds`, which have those times and step numbers."""
        history, slices = self._history, len(bounds) - 1
        marks = np.bincount(bounds + 2, minlength=history.events + 2)
        bounds_before = np.cumsum(marks, dtype=np.int8)[1:]  # for each event, at its number
        del marks
        since = np.where(history.born < 0, np.int8(0), bounds_before[history.born])
        until = np.where(self._kept, np.int8(slices + 1), bounds_before[history.died] - np.int8(1))
        blocks = np.flatnonzero(since < until)
        counts = self._levels(blocks, since, until, np.ones(len(blocks), np.int64), slices)
        sizes = self._levels(blocks, since, until, history.sizes[blocks], slices)
        lately = blocks[(until[blocks] < slices) & (until[blocks] >= slices - _RISES)]
        rising = _rising(counts, np.bincount(self._line_of[lately], minlength=self._count))
        del blocks
        kept = np.flatnonzero(self._kept & rising[self._line_of]).astype(np.int32)
        kept = kept[np.argsort(self._line_of[kept], kind="stable")]
        edges = np.searchsorted(self._line_of[kept], np.arange(self._count + 1, dtype=np.int32))
        found = {}
        for line in np.flatnonzero(np.diff(edges)).tolist():
            own = kept[edges[line] : edges[line + 1]]
            # The last level still has the temporaries of its moment, so rates leave it out.
            flat = np.flatnonzero(np.diff(counts[line, :-1]) <= 0)
            start = int(flat[-1]) + 1 if len(flat) else 0
            gains = [int(level[line, -2] - level[line, start]) for level in (sizes, counts)]
            if gains[0] > 0:
                per_step = _rates(gains, None if steps is None else steps[-2] - steps[start])
                seconds = None if times is None else (times[-2] - times[start]) / 1e9
                held = self._held(own[since[own] < slices], own[since[own] >= slices])
                found[line] = Pile(held, *per_step, *_rates(gains, seconds))
        return found

    def _levels(
        self, blocks: Longs, since: _Bounds, until: _Bounds, values: Longs, slices: int
    ) -> Longs:
        """A row for each line: its level in each slice, and then at the last bound."""
        width = slices + 2
        cells, count = self._line_of[blocks].astype(np.int64) * width, self._count * width
        changes = totals(cells + since[blocks], values, count)
        changes -= totals(cells + until[blocks], values, count)
        return np.cumsum(changes.reshape(-1, width), axis=1)[:, :-1]

    def _held(self, older: Indices, newer: Indices) -> Indices:
        """Blocks of the last slice may be temporaries, so they count if they are like the rest."""
        history = self._history
        if len(older):
            alike = history.sizes[newer] // 2 <= history.sizes[older].max()
            if history.died[older].min() == history.events:
                alike &= history.died[newer] == history.events
            newer = newer[alike]
        return np.concatenate([older, newer])


def _rising(levels: Longs, freed: Longs) -> Mask:
    """`freed` counts the blocks that left the level lately. It wavers by chance if many do."""
    rises = np.diff(levels, axis=1)
    clean = rises[:, :-1]
    steady = clean[:, -1] >= _SLOWEST_END * clean[:, 1:].mean(axis=1)
    beyond_chance = clean[:, -_RISES:].sum(axis=1) >= 3 * np.sqrt(freed)
    return np.asarray((rises[:, -_RISES - 1 :] > 0).all(axis=1) & steady & beyond_chance)


def _rates(gains: list[int], span: float | None) -> tuple[float | None, float | None]:
    return (gains[0] / float(span), gains[1] / float(span)) if span else (None, None)
