"""Chooses the moments of a history that the page can show, and finds the blocks live at them."""

from __future__ import annotations

from itertools import pairwise

import attrs
import numpy as np

from memory.recording.origins import Origin
from memory.report.read.history import History, Indices, Longs, totals

NS_PER_US = 1000


def thinned(sizes: Longs, times: Longs | None, most: int) -> Longs:
    """The indices of about `most` points: the highest, lowest and last of each stretch.

    Stretches are cut both by count and by time, so bursts and slow phases both keep their shape.
    `times` may lack the first point's time.
    """
    if len(sizes) <= most:
        return np.arange(len(sizes), dtype=np.int64)
    cuts = max(most // 5, 1) + 1
    edges = np.linspace(0, len(sizes), cuts).astype(np.int64)
    if times is not None:
        # Halfway between, so that at an even pace the two kinds of cut do not coincide.
        halves = np.linspace(times[0], times[-1], 2 * cuts - 1)[1::2]
        by_time = np.searchsorted(times, halves.astype(np.int64))
        edges = np.union1d(edges, by_time + len(sizes) - len(times))
    kept = [0]
    for first, end in pairwise(edges.tolist()):
        stretch = sizes[first:end]
        kept += first + int(stretch.argmax()), first + int(stretch.argmin()), end - 1
    return np.unique(np.array(kept, np.int64))


@attrs.frozen(eq=False)
class Clock:
    """Gives events their positions on the chart: microseconds, or else the count of events."""

    times: Longs | None

    def positions(self, events: Longs | Indices) -> Longs:
        if self.times is None:
            return events.astype(np.int64) + 1
        if not len(self.times):
            return np.zeros(len(events), np.int64)
        return self.times.take(events, mode="clip") // NS_PER_US


@attrs.frozen(eq=False)
class Moments:
    """A moment is an index into `events`, and stands for the state after that event.

    The arrays from `blocks` to `origin_of` have the blocks that are live at some moment: at those
    from their first, and before their end.
    """

    events: Longs
    allocated: Longs
    blocks: Indices  # into the history's arrays
    sizes: Longs
    firsts: Indices
    ends: Indices
    origin_of: Indices
    origins: list[Origin]  # only those of these blocks

    @property
    def peak(self) -> int:
        return int(self.allocated.argmax())

    @property
    def last(self) -> int:
        return len(self.events) - 1

    def live_at(self, moment: int) -> Longs:
        return np.flatnonzero((self.firsts <= moment) & (moment < self.ends))

    def weights(self) -> Longs:
        """What each origin holds at the peak, at the end, on average or in one block: the most."""
        count = len(self.origins)
        shares = (self.ends - self.firsts) / len(self.events)
        shares *= self.sizes
        weights = totals(self.origin_of, shares.astype(np.int64), count)
        np.maximum.at(weights, self.origin_of, self.sizes)
        for live in map(self.live_at, (self.peak, self.last)):
            weights = np.maximum(weights, totals(self.origin_of[live], self.sizes[live], count))
        return weights


def choose_moments(history: History, clock: Clock, most: int, wanted: list[int]) -> Moments:
    """About `most` moments, with the events that are `wanted` among them."""
    allocated = history.allocated()
    events = np.union1d(thinned(allocated, clock.times, most) - 1, np.array(wanted, np.int64))
    allocated = allocated[events + 1]
    firsts = np.searchsorted(events.astype(np.int32), history.born).astype(np.int32)
    ends = np.searchsorted(events.astype(np.int32), history.died).astype(np.int32)
    blocks = np.flatnonzero(firsts < ends).astype(np.int32)
    origin_of = history.origin_of[blocks]
    used = np.zeros(len(history.origins), np.bool_)
    used[origin_of] = True
    return Moments(
        events,
        allocated,
        blocks,
        history.sizes[blocks],
        firsts[blocks],
        ends[blocks],
        (np.cumsum(used, dtype=np.int32) - 1)[origin_of],
        [history.origins[number] for number in np.flatnonzero(used).tolist()],
    )
