"""The bands of the page's stacked chart, under each grouping."""

from __future__ import annotations

from collections import Counter, defaultdict

import attrs
import numpy as np

from memory.recording.origins import Origin
from memory.recording.owners import NO_LINE, NO_MODULE, NO_TAG
from memory.report.holders import MAIN_PART, MAPPED
from memory.report.page.moments import Moments
from memory.report.page.packing import Data
from memory.report.read.history import History, Indices, Longs, totals

# For each grouping, in the order of the buttons, the name that tells the reader nothing.
UNKNOWN = {"role": "other", "module": NO_MODULE, "line": NO_LINE, "tag": NO_TAG}
_MOST_BANDS = 8
_ROLE_ORDER = (
    "parameters",
    "optimizer",
    "other",
    "gradients",
    "batches",
    "activations",
    "temporaries",
)


@attrs.frozen(eq=False)
class Grouping:
    bands: list[Data]  # from the bottom up: `name`, `sizes` at each moment, and perhaps `kind`
    band_of: Indices  # each origin
    known: float  # the share of the weight that lies in bands with a telling name
    wanted_band: int | None


def group(
    moments: Moments, weights: Longs, grouping: str, pile: tuple[str, str] | None = None
) -> Grouping:
    """The heaviest groups get a band each, and the rest share one. So does the group of `pile`,
    which is a user's line and a library's."""
    split = _line_to_split(moments.origins, weights) if grouping == "line" else None

    def name_of(name: str, library: str) -> str:
        return f"{name}, through {library}" if name == split and library else name

    wanted = name_of(*pile) if pile else None
    numbers: dict[str, int] = {}
    group_of = np.array(
        [
            numbers.setdefault(name_of(each.name(grouping), each.library), len(numbers))
            for each in moments.origins
        ],
        np.int32,
    )
    names, weights = list(numbers), totals(group_of, weights, len(numbers))
    ranked = np.argsort(-weights, kind="stable").tolist()
    ranked.sort(key=lambda number: names[number] != wanted)
    own = ranked if len(ranked) <= _MOST_BANDS + 1 else ranked[:_MOST_BANDS]
    row_of = np.full(len(names), len(own), np.int32)
    row_of[own] = np.arange(len(own))
    rows = _sizes(moments, row_of[group_of], len(own) + 1)

    # Steady bands lie at the bottom, where those above do not bend them.
    if grouping == "role":
        order = sorted(range(len(own)), key=lambda row: _ROLE_ORDER.index(names[own[row]]))
    else:
        order = sorted(range(len(own)), key=lambda row: _restlessness(rows[row]))
    bands: list[Data] = [{"name": names[own[row]], "sizes": rows[row]} for row in order]
    if rest := len(names) - len(own):
        bands.append({"name": f"({rest:,} more)", "sizes": rows[-1], "kind": "rest"})
    band_of_row = np.argsort([*order, len(own)]).astype(np.int32)
    known = sum(int(weights[number]) for number in own if names[number] != UNKNOWN[grouping])
    wanted_band = next((at for at, band in enumerate(bands) if band["name"] == wanted), None)
    share = known / max(int(weights.sum()), 1)
    return Grouping(bands, band_of_row[row_of[group_of]], share, wanted_band)


def _line_to_split(origins: list[Origin], weights: Longs) -> str | None:
    """One such as `trainer.train()`, which has most of the weight through several library lines."""
    parts: dict[str, Counter[str]] = defaultdict(Counter)
    for origin, weight in zip(origins, weights.tolist(), strict=True):
        parts[origin.line][origin.library] += weight
    half = int(weights.sum()) / 2
    for line, own in parts.items():
        if own.total() > half and max(own.values()) < MAIN_PART * own.total():
            return line
    return None


def most_informative(groupings: dict[str, Grouping]) -> str:
    """The first that names most of the memory and divides it, or else the one that names most."""
    for name in ("role", "tag", "module", "line"):
        if groupings[name].known > 0.5 and len(groupings[name].bands) > 1:
            return name
    return max(("line", "tag", "module", "role"), key=lambda name: groupings[name].known)


def mapped_band(history: History, moments: Moments) -> Data:
    """Agrees with History.mapped_after."""
    times = np.full(len(moments.events), -1, np.int64)
    if history.times is not None:
        times[1:] = history.times[moments.events[1:]]
    # In floats, since nothing bounds the sum of these sizes.
    changes = np.zeros(len(times) + 1)
    for size, _, _, until in history.mapped:
        changes[0] += size
        changes[len(times) if until is None else np.searchsorted(times, until, "right")] -= size
    sizes = np.cumsum(changes[:-1]).clip(0, 2.0**62).astype(np.int64)
    return {"name": MAPPED, "sizes": sizes, "kind": "mapped"}


def _sizes(moments: Moments, row_of: Indices, count: int) -> Longs:
    """A row of sizes at each moment, given the row of each origin."""
    width = len(moments.events) + 1
    starts = (row_of * np.int32(width))[moments.origin_of]
    changes = totals(starts + moments.firsts, moments.sizes, count * width)
    changes -= totals(starts + moments.ends, moments.sizes, count * width)
    return np.cumsum(changes.reshape(count, width)[:, :-1], axis=1)


def _restlessness(sizes: Longs) -> float:
    return float(np.abs(np.diff(sizes)).sum(dtype=np.float64)) / max(int(sizes.max()), 1)
