"""Reserved memory and fragmentation, worked out from the segment events of a journal."""

from __future__ import annotations

import bisect

import numpy as np

from memory._native.record import Action
from memory.report.read.history import Addresses, History, Longs, Mask
from memory.report.read.matching import Events, match, summable

_PADDING = 64  # a block takes up a multiple of this
_BATCH = 1 << 16


def add_segments(history: History, events: Events) -> None:
    """Fills in `reserved`, `gaps` and `idle`. Freeing what was never reserved changes nothing."""
    actions = events.actions
    at = np.flatnonzero((actions >= Action.SEGMENT_ALLOC) & (actions <= Action.SEGMENT_UNMAP))
    if not len(at):
        return
    actions, addresses = actions[at], events.addresses[at]
    sizes = summable(events.sizes[at], history.place)
    sizes = np.minimum(sizes.view(np.uint64), ~addresses).view(np.int64)  # no end past 2**64
    if actions.max() < Action.SEGMENT_MAP:
        changes, starts, ends = _whole_segments(actions == Action.SEGMENT_ALLOC, addresses, sizes)
    else:
        runs, changes = _Runs(), np.empty(len(at), np.int64)
        for first in range(0, len(at), _BATCH):
            part = slice(first, first + _BATCH)
            columns = actions[part].tolist(), addresses[part].tolist(), sizes[part].tolist()
            changes[part] = list(map(runs.apply, *columns))
        starts, ends = np.array(runs.starts, np.uint64), np.array(runs.ends, np.uint64)
    history.reserved_at = np.concatenate([[-1], at])
    history.reserved = np.concatenate([[0], np.cumsum(changes)])
    if len(starts):
        _add_gaps(history, starts, ends)


def _whole_segments(
    grows: Mask, addresses: Addresses, sizes: Longs
) -> tuple[Longs, Addresses, Addresses]:
    """The change at each event, and the ranges left, where segments are freed as they came."""
    end_of, _ = match(addresses, grows, ~grows)
    changes = np.append(np.where(grows, sizes, 0), 0)
    np.subtract.at(changes, end_of[grows], sizes[grows])
    left = np.flatnonzero(grows & (end_of == len(grows)))
    left = left[np.argsort(addresses[left])]
    return changes[:-1], addresses[left], addresses[left] + sizes[left].view(np.uint64)


class _Runs:
    """Disjoint ranges in order, which grow and shrink by the page."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []

    def apply(self, action: int, start: int, size: int) -> int:
        """Gives the change of reserved bytes."""
        if not size:
            return 0
        starts, ends, end = self.starts, self.ends, start + size
        removed = self._remove(start, end)
        if action in (Action.SEGMENT_FREE, Action.SEGMENT_UNMAP):
            return -removed
        low = high = bisect.bisect(starts, start)
        if action == Action.SEGMENT_MAP:
            if low and ends[low - 1] == start:
                low, start = low - 1, starts[low - 1]
            if high < len(starts) and starts[high] == end:
                high, end = high + 1, ends[high]
        starts[low:high], ends[low:high] = [start], [end]
        return size - removed

    def _remove(self, start: int, end: int) -> int:
        starts, ends = self.starts, self.ends
        low, high = bisect.bisect(ends, start), bisect.bisect_left(starts, end)
        if low >= high:
            return 0
        rest = [(a, b) for a, b in ((starts[low], start), (end, ends[high - 1])) if a < b]
        removed = sum(ends[low:high]) - sum(starts[low:high]) - sum(b - a for a, b in rest)
        starts[low:high], ends[low:high] = [a for a, _ in rest], [b for _, b in rest]
        return removed


def _add_gaps(history: History, starts: Addresses, ends: Addresses) -> None:
    live = np.flatnonzero(history.died == history.events)
    live = live[np.argsort(history.addresses[live])]
    lows = history.addresses[live]
    segment = np.searchsorted(starts, lows, side="right") - 1
    inside = (segment >= 0) & (lows < ends[segment])
    lows, segment, sizes = lows[inside], segment[inside], history.sizes[live[inside]]
    highs = lows + (sizes.view(np.uint64) + (_PADDING - 1)) // _PADDING * _PADDING
    used = np.zeros(len(starts), np.bool_)
    used[segment] = True
    history.idle = int((ends - starts)[~used].sum())
    # A gap follows each block, and one precedes the first block of each segment.
    first, last = np.diff(segment, prepend=-1) != 0, np.diff(segment, append=-1) != 0
    following = np.where(last, ends[segment], np.roll(lows, -1))
    gaps = np.concatenate([lows[first] - starts[used], following - np.minimum(highs, following)])
    history.gaps = gaps[gaps > 0].view(np.int64)
