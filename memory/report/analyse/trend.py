"""Tells a level that keeps rising from one that warms up, wavers, or is emptied now and then."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from memory.report.read.history import Longs

SLICES = 32  # a run is cut into this many at most
_FEWEST_RISES = 4
_SLOWEST_END = 0.45  # the gain in the last third, over that in the one before
_LONGEST_REST = 0.1  # the share of the run that may follow the last rise, if rises are frequent


class Rise(NamedTuple):
    """Rates are to be taken between the points `first` and `last`."""

    first: int
    last: int
    gain: int  # over the last two thirds
    began: float  # the share of the run before the first rise


def floor_of(levels: Longs) -> Longs:
    """At each point, the part of the level that is never given back."""
    return np.minimum.accumulate(levels[..., ::-1], axis=-1)[..., ::-1]


def may_rise(rows: Longs) -> list[int]:
    """The rows of levels that are worth a look."""
    rises = (np.diff(floor_of(rows), axis=1) > 0).sum(axis=1)
    return list(np.flatnonzero(rises >= min(_FEWEST_RISES, rows.shape[1] - 1)).tolist())


def find_rise(levels: Longs) -> Rise | None:
    """The levels are evenly spread over a run's work. The last may include temporaries."""
    floor = floor_of(levels)
    rises, slices = np.diff(floor), len(levels) - 1
    third = max(round(slices / 3), 1)
    least = rises[slices // 2 : -1].sum() / slices / 5
    at = np.flatnonzero(rises > least)
    clean = at[at < slices - 1]
    if slices < 3 or len(at) < min(_FEWEST_RISES, slices) or at[0] > slices - third:
        return None
    rises[-1] = min(rises[-1], int(np.median(rises[clean])))
    start = max(slices - 2 * third, 0)
    middle, late = int(rises[start:-third].sum()), int(rises[-third:].sum())
    gain = middle + late
    period = np.median(np.diff(clean))  # a step, or an epoch
    goes_on = slices - 2 - clean[-1] <= max(1.5 * period, _LONGEST_REST * slices)
    is_steady = late >= _SLOWEST_END * middle and rises[start:].max() <= 0.6 * gain
    is_repeated = np.count_nonzero(at >= start) >= min(3, slices - start)
    stays = np.quantile(levels - floor, 0.9) <= gain / 2
    if not (goes_on and is_steady and is_repeated and stays):
        return None
    # What came before the last two thirds may be set-up.
    first = min(clean[np.searchsorted(clean, start).clip(max=len(clean) - 1)], clean[-2])
    return Rise(int(first) + 1, int(clean[-1]) + 1, gain, at[0] / slices)


def rate(levels: Longs, clock: Longs | None, rise: Rise) -> float | None:
    """For each unit of the clock, which has a reading for each level."""
    if clock is None or (span := clock[rise.last] - clock[rise.first]) <= 0:
        return None
    floor = floor_of(levels)
    return float(floor[rise.last] - floor[rise.first]) / float(span)
