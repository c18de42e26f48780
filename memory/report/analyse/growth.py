"""Finds the source lines whose blocks pile up as a run goes on.

The run is cut into slices, at optimizer steps if it has them. A line's level in a slice is the
number of its blocks that live through all of that slice, which leaves its temporaries out. A line
that keeps replacing a block by a larger one has no such level, so its bytes are followed instead.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memory.report.analyse import loops, trend
from memory.report.read.history import History, Indices, Longs, Mask, totals

FEWEST_STEPS = 4
_LONG_TAIL = 4  # what follows the last step is a run of its own if it is as long as so many steps
_PAUSES = 3  # so many of the longest waits count as no longer than the next
_LEAST_ENLARGEMENT = 1 << 18
_Bounds = NDArray[np.int8]


class Pile(NamedTuple):
    """What one pair of a user's line and a library's line keeps."""

    blocks: Indices
    bytes_per_step: float | None
    blocks_per_step: float | None
    bytes_per_second: float | None
    blocks_per_second: float | None
    is_replaced: bool = False  # it is one block, or a few, that are made anew and larger


def find(history: History, places: list[History]) -> list[Pile]:
    """`places` are all the histories of its process."""
    births = history.born[history.born >= 0]
    if len(births) < FEWEST_STEPS:
        return []
    lines, piles, times = _Lines(history), {}, history.times
    if times is not None and len(history.step_times):
        steps = np.searchsorted(times, history.step_times, side="right") - 1
        in_steps = int(np.searchsorted(births, steps[-1], side="right"))
        if len(steps) >= FEWEST_STEPS:
            chosen = _evenly(len(steps))
            bounds, moments = steps[chosen], history.step_times[chosen]
            if in_steps < len(births) and len(steps) > trend.SLICES:  # as a last validation is
                bounds[-1] = births[-1]
            piles = lines.piles(bounds, moments, chosen)
        per_step = (in_steps + history.folded / 2) / len(steps)
        if (births := births[in_steps:]).size <= _LONG_TAIL * max(per_step, 1):
            return list(piles.values())
    if len(births) > FEWEST_STEPS + 1 and not _was_set_up(history, births, places):
        slicings = _slicings(history, births)
        for bounds in slicings:
            found = lines.piles(bounds, None if times is None else times[bounds.clip(0)], None)
            for line, pile in found.items():
                is_new = not lines.was_emptied(line, int(births[0]), len(pile.blocks))
                if is_new and loops.is_loop(history, pile.blocks, pile.is_replaced, slicings):
                    piles.setdefault(line, pile)
    return list(piles.values())


def _evenly(count: int) -> Longs:
    return np.linspace(0, count - 1, min(count, trend.SLICES + 1)).round().astype(np.int64)


def _work(times: Longs) -> Longs:
    """The time from the first of these to each later one, without the pauses."""
    waits = np.diff(times)
    work: Longs = np.cumsum(waits.clip(max=np.partition(waits, -_PAUSES - 1)[-_PAUSES - 1]))
    return work


def _was_set_up(history: History, births: Indices, places: list[History]) -> bool:
    """Whether the process then did the last third of its work elsewhere, as after loading data."""
    if history.times is None:
        return False
    first, last = history.times[births[[0, -1]]]
    for other in places:
        if other is not history and other.times is not None:
            times = other.times[other.born[other.born >= 0]]
            later = times[times > last]
            if len(later) > _PAUSES + 1 and 2 * _work(later)[-1] > last - first:
                return True
    return False


def _slicings(history: History, births: Indices) -> list[Longs]:
    """Set-up may take most of the allocations or most of the time, so there is one by each.

    A bound lies just before a birth, where a block and its replacement are not both live.
    """
    chosen = [_evenly(len(births))]
    if history.times is not None:
        work = _work(history.times[births])
        if work[-1] > 0:
            moments = np.linspace(0, work[-1], len(chosen[0])).astype(np.int64)
            chosen.append(np.searchsorted(work, moments, side="right"))
            if history.folded:  # then most allocations that are left are from the very end
                del chosen[0]
    return [np.append(births[each[:-1]] - 1, births[-1]).astype(np.int64) for each in chosen]


class _Lines:
    def __init__(self, history: History) -> None:
        self._history = history
        pairs: dict[tuple[str, str], int] = {}
        numbers = [pairs.setdefault(origin.stack.lines, len(pairs)) for origin in history.origins]
        self._count = len(pairs)
        self._line_of: Indices = np.array(numbers, np.int32)[history.origin_of]
        self._newest = np.full(self._count, -1, np.int32)
        np.maximum.at(self._newest, self._line_of, history.born)
        # A block that outlives its line's last allocation counts as kept, since a program that
        # ends normally frees its pile too.
        self._kept: Mask = history.died > self._newest[self._line_of]

    def was_emptied(self, line: int, before: int, count: int) -> bool:
        """Whether it has held about as many blocks before that event, as an evaluation does."""
        history = self._history
        own = (self._line_of == line) & (history.born < before) & ~self._kept
        births, deaths = np.sort(history.born[own]), np.sort(history.died[own])
        live = np.arange(1, len(births) + 1) - np.searchsorted(deaths, births)
        return count > 1 and bool(live.max(initial=0) >= 0.9 * count)

    def piles(self, bounds: Longs, times: Longs | None, steps: Longs | None) -> dict[int, Pile]:
        """The slices lie between the events `bounds`, which have those times and step numbers."""
        history, slices = self._history, len(bounds) - 1
        marks = np.bincount(bounds + 2, minlength=history.events + 2)
        bounds_before = np.cumsum(marks, dtype=np.int8)[1:]  # for each event, at its number
        del marks
        since = np.where(history.born < 0, np.int8(0), bounds_before[history.born])
        until = np.where(self._kept, np.int8(slices + 2), bounds_before[history.died])
        blocks = np.flatnonzero(since < until).astype(np.int32)  # those that are live at a bound
        since, until, sizes = since[blocks], until[blocks], history.sizes[blocks]
        line_of = self._line_of[blocks]

        def levels(until: _Bounds, values: Longs) -> Longs:
            """A row for each line: its level in each slice, and then at the last bound."""
            width = slices + 3
            cells, count = line_of.astype(np.int64) * width, self._count * width
            changes = totals(cells + since, values, count) - totals(cells + until, values, count)
            return np.cumsum(changes.reshape(-1, width), axis=1)[:, :-2]

        def pile(held: Indices, rise: trend.Rise, nbytes: Longs, counts: Longs | None) -> Pile:
            rates = [
                None if each is None else trend.rate(each, clock, rise)
                for clock in (steps, times)
                for each in (nbytes, counts)
            ]
            a, b = (None if rate is None else rate * 1e9 for rate in rates[2:])
            return Pile(held, rates[0], rates[1], a, b, counts is None)

        through = until - np.int8(1)
        counts, nbytes = levels(through, np.ones(len(blocks), np.int64)), levels(through, sizes)
        lately = (since < through) & (through < slices) & (through >= slices // 3)
        freed = np.bincount(line_of[lately], minlength=self._count)
        found = {}
        for line in trend.may_rise(counts):
            rise = trend.find_rise(counts[line])
            # A level wavers by chance if many blocks leave it.
            if rise and rise.gain >= 3 * np.sqrt(freed[line]):
                own = (line_of == line) & self._kept[blocks]
                held = self._held(blocks[own & (since < slices)], blocks[own & (since >= slices)])
                if len(held) and nbytes[line, rise.last] > nbytes[line, rise.first]:
                    found[line] = pile(held, rise, nbytes[line], counts[line])
        nbytes = levels(until, sizes)
        for line in set(trend.may_rise(nbytes)) - found.keys():
            rise = trend.find_rise(nbytes[line])
            falls = -np.diff(nbytes[line]).clip(max=0).sum()  # as random sizes have
            least = max(_LEAST_ENLARGEMENT, 0.3 * nbytes[line, -2], 2 * falls)
            is_much = rise and rise.gain >= least
            if rise and is_much and len(held := self._last_of_many(line)):
                found[line] = pile(held, rise, nbytes[line], None)
        return found

    def _held(self, older: Indices, newer: Indices) -> Indices:
        """Blocks of the last slice may be temporaries, so they count if they are like the rest."""
        history = self._history
        if len(older):
            alike = history.sizes[newer] // 2 <= history.sizes[older].max()
            if history.died[older].min() == history.events:
                alike &= history.died[newer] == history.events
            newer = newer[alike]
        return np.concatenate([older, newer])

    def _last_of_many(self, line: int) -> Indices:
        """What a line holds in the end, if that has replaced many others."""
        history = self._history
        own = np.flatnonzero(self._line_of == line).astype(np.int32)
        kept = own[self._kept[own]]
        # The block before the newest is freed right after that has been made.
        is_replaced = history.died[kept] <= min(self._newest[line] + 4, history.events - 1)
        last: Indices = kept[~is_replaced | (history.born[kept] == self._newest[line])]
        return last if FEWEST_STEPS * len(last) <= len(own) else last[:0]
