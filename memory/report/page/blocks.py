"""What the page knows of single blocks and their stacks.

The largest and the longest-lived blocks are kept one by one. The rest are folded into totals for
each origin, for as many origins as there is room.
"""

from __future__ import annotations

import numpy as np

from memory.recording.origins import Origin
from memory.recording.owners import Frame, frame_text, is_python, is_the_users, library_text
from memory.report.page.bands import UNKNOWN, Grouping
from memory.report.page.moments import Clock, Moments
from memory.report.page.packing import Data
from memory.report.read.history import History, Indices, Longs, Mask, totals

_BLOCKS_PER_ORIGIN, _CHANGES_PER_BLOCK = 4, 5
_MOST_LIBRARY_FRAMES, _MOST_FRAMES = 60, 120
_BATCH = 1 << 18  # blocks that are folded at a time, which bounds the memory for sorting


def block_data(
    history: History,
    clock: Clock,
    moments: Moments,
    weights: Longs,
    groupings: dict[str, Grouping],
    most: int,
) -> Data:
    """With at most `most` single blocks, and origins and folded totals in proportion."""
    ranked = np.argsort(-weights, kind="stable")[: most // _BLOCKS_PER_ORIGIN]
    number_of = np.full(len(weights), -1, np.int32)
    number_of[ranked] = np.arange(len(ranked))
    origin_of = number_of[moments.origin_of]

    rest = origin_of >= 0
    kept = _kept(moments, rest, most)
    rest[kept] = False
    rest[rest] = _affordable(moments, origin_of[rest], most * _CHANGES_PER_BLOCK)

    born, died = history.born[moments.blocks[kept]], history.died[moments.blocks[kept]]
    births = np.where(born < 0, -1, clock.positions(born))
    frames: dict[Frame, int] = {}
    origins = [
        _origin(moments.origins[origin], frames)
        | {"bands": {name: int(each.band_of[origin]) for name, each in groupings.items()}}
        for origin in ranked.tolist()
    ]
    return {
        "origins": origins,
        "frames": list(map(_frame, frames)),
        "blocks": {
            "origins": origin_of[kept].tolist(),
            "sizes": moments.sizes[kept].tolist(),
            "firsts": moments.firsts[kept],
            "spans": (moments.ends[kept] - moments.firsts[kept]).tolist(),
            "births": births,  # -1 for before the recording
            "lives": np.where(died < history.events, clock.positions(died) - births, -1).tolist(),
        },
        "folded": _folded(moments, origin_of, rest),
    }


def _kept(moments: Moments, candidates: Mask, most: int) -> Longs:
    """Equal parts of the largest at the peak, at the end and of all, and of the longest-lived."""
    if np.count_nonzero(candidates) <= most:
        return np.flatnonzero(candidates)
    left = candidates.copy()

    def keep(among: Longs, values: Longs | Indices) -> None:
        surplus = len(among) - most // 4
        if surplus > 0:
            among = among[np.argpartition(values[among], surplus)[surplus:]]
        left[among] = False

    for live in map(moments.live_at, (moments.peak, moments.last)):
        keep(live[left[live]], moments.sizes)
    keep(np.flatnonzero(left), moments.sizes)
    keep(np.flatnonzero(left), moments.ends - moments.firsts)
    return np.flatnonzero(candidates & ~left)


def _affordable(moments: Moments, origin_of: Indices, most_changes: int) -> Mask:
    """Which of these blocks to fold: those of the first origins whose changes have room."""
    costs = np.minimum(2 * np.bincount(origin_of), len(moments.events))
    chosen = np.zeros(len(costs), np.bool_)
    for origin, cost in enumerate(costs.tolist()):
        if cost <= most_changes:
            chosen[origin] = True
            most_changes -= cost
    return chosen[origin_of]


def _folded(moments: Moments, origin_of: Indices, chosen: Mask) -> Data:
    """How the bytes and the count of each origin's chosen blocks change at each moment."""
    width = len(moments.events) + 1
    keys = sizes = counts = np.zeros(0, np.int64)
    for start in range(0, len(chosen), _BATCH):
        batch = start + np.flatnonzero(chosen[start : start + _BATCH])
        rows, ones = origin_of[batch].astype(np.int64) * width, np.ones(len(batch), np.int64)
        keys, key_of = np.unique(
            np.concatenate([keys, rows + moments.firsts[batch], rows + moments.ends[batch]]),
            return_inverse=True,
        )
        added = moments.sizes[batch]
        sizes = totals(key_of, np.concatenate([sizes, added, -added]), len(keys))
        counts = totals(key_of, np.concatenate([counts, ones, -ones]), len(keys))
    changed = (sizes != 0) | (counts != 0)
    return {
        "origins": keys[changed] // width,
        "moments": keys[changed] % width,
        "sizes": sizes[changed].tolist(),
        "counts": counts[changed].tolist(),
    }


def stack_data(origin: Origin) -> list[Data]:
    return list(map(_frame, _shown_frames(origin)[0]))


def _shown_frames(origin: Origin) -> tuple[list[Frame], int]:
    """And how many are left out. Native frames show only where there is no other kind."""
    stack = [frame for frame in origin.frames if is_python(frame)] or origin.frames
    outer = filter(_is_users, stack[_MOST_LIBRARY_FRAMES:])
    shown = [*stack[:_MOST_LIBRARY_FRAMES], *outer][:_MOST_FRAMES]
    return shown, len(stack) - len(shown)


def _origin(origin: Origin, frames: dict[Frame, int]) -> Data:
    """Numbers its frames in `frames`."""
    shown, omitted = _shown_frames(origin)
    names = {grouping: origin.name(grouping) for grouping in UNKNOWN}
    return {
        "names": names,
        "labels": [names[by] for by in ("role", "module", "tag") if names[by] != UNKNOWN[by]],
        "frames": [frames.setdefault(frame, len(frames)) for frame in shown],
        "omitted": omitted,
    }


def _frame(frame: Frame) -> Data:
    user = _is_users(frame)
    return {"text": frame_text(frame) if user else library_text(frame), "user": user}


def _is_users(frame: Frame) -> bool:
    return is_python(frame) and is_the_users(frame)
