"""Pairs allocations with their frees, for snapshots and journals alike."""

from __future__ import annotations

import attrs
import numpy as np
from numpy.typing import NDArray

from memory._errors import FormatError
from memory._native.record import Action
from memory.recording.origins import Origin
from memory.report.read.history import Addresses, Failure, History, Indices, Longs, Mask


@attrs.define(eq=False)
class Events:
    """The events of one place, as columns."""

    actions: NDArray[np.uint8]
    addresses: Addresses
    sizes: Longs
    streams: Indices
    origin_of: Indices

    def are(self, *actions: int) -> Mask:
        wanted = np.zeros(256, np.bool_)
        wanted[list(actions)] = True
        return wanted[self.actions]


def match(addresses: Addresses, begins: Mask, ends: Mask) -> tuple[Indices, Mask]:
    """For each event that begins a life, the event that ends it; and the ends that began nowhere.

    A life ends at the next event on its address, even if that begins another, and otherwise at the
    number of events.
    """
    order = np.flatnonzero(begins | ends).astype(np.int32)
    order = order[np.argsort(addresses[order], kind="stable")]
    ordered = addresses[order]
    paired = (ordered[1:] == ordered[:-1]) & begins[order[:-1]]
    del ordered
    end_of, unmatched = np.full(len(addresses), len(addresses), np.int32), ends.copy()
    closing = order[1:][paired]
    end_of[order[:-1][paired]] = closing
    unmatched[closing] = False
    return end_of, unmatched


def history_of(place: str, events: Events, origins: list[Origin], keep_earlier: bool) -> History:
    """With `keep_earlier`, a free with no allocation gives a block from before the first event."""
    allocates = events.are(Action.ALLOC)
    end_of, unmatched = match(
        events.addresses, allocates, events.are(Action.FREE, Action.FREE_COMPLETED)
    )
    first = np.flatnonzero(allocates | unmatched if keep_earlier else allocates).astype(np.int32)
    earlier = unmatched[first]
    return History(
        place,
        len(events.actions),
        events.addresses[first],
        summable(events.sizes[first], place),
        events.streams[first],
        born=np.where(earlier, np.int32(-1), first),
        died=np.where(earlier, first, end_of[first]),
        origin_of=events.origin_of[first],
        origins=origins,
        failures=[
            Failure(
                at, int(events.sizes[at]), int(events.streams[at]), origins[events.origin_of[at]]
            )
            for at in np.flatnonzero(events.actions == Action.REFUSAL).tolist()
        ],
    )


def summable(sizes: Longs, place: str) -> Longs:
    """Refuses sizes whose sums would overflow."""
    if sizes.sum(dtype=np.float64) >= 2.0**63:
        raise FormatError(f"the sizes on {place} are damaged: they add up to 8 EiB or more")
    return sizes


def blocks_at(history: History, addresses: Addresses, after: Longs) -> Longs:
    """The block that is live at each address after the event given for it, or -1."""
    if not len(addresses):
        return np.zeros(0, np.int64)
    wanted, rank_of_query = np.unique(addresses, return_inverse=True)
    ranks = np.searchsorted(wanted, history.addresses).clip(max=len(wanted) - 1)
    blocks = np.flatnonzero(wanted[ranks] == history.addresses)
    if not len(blocks):
        return np.full(len(addresses), -1, np.int64)
    span = history.events + 1
    keys = ranks[blocks] * span + history.born[blocks]
    order = np.argsort(keys, kind="stable")
    newest = np.searchsorted(keys[order], rank_of_query * span + after, side="right") - 1
    found = blocks[order[newest]]
    live = (history.born[found] <= after) & (history.died[found] > after)
    return np.where(live & (history.addresses[found] == addresses), found, -1)
