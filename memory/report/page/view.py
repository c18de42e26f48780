"""The page's data for one place of one process, in as much detail as its size allows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import attrs
import numpy as np

from memory.recording.origins import Origin
from memory.report import sections, words
from memory.report.analyse.summary import Row
from memory.report.holders import Layout
from memory.report.page import bands, findings
from memory.report.page.blocks import block_data, stack_data
from memory.report.page.moments import NS_PER_US, Clock, choose_moments, thinned
from memory.report.page.packing import Data, pack_within
from memory.report.read.history import History
from memory.report.table import Table

# The first try expects these sizes once packed. They also bound the browser's work on data that
# packs much better.
_BYTES_PER_MOMENT, _BYTES_PER_BLOCK = 24, 40
_LEAST_MOMENTS, _LEAST_BLOCKS = 40, 24
_CHART_SHARE = 0.6
_MOST_REFUSALS, _MOST_MAPPED_MODULES = 50, 20


def packed_view(
    history: History, summary: Row, clock: Clock, layout: Layout, end: int, nbytes: int
) -> Data:
    """Its `chart` and its `blocks`. `end` is when its process ended, in nanoseconds."""
    view = _View(history, summary, clock, layout, end)
    room = int(nbytes * _CHART_SHARE)
    chart = pack_within(room, view.chart, room // _BYTES_PER_MOMENT, _LEAST_MOMENTS)
    room = nbytes - len(chart)
    blocks = pack_within(room, view.blocks, room // _BYTES_PER_BLOCK, _LEAST_BLOCKS)
    return {"chart": chart, "blocks": blocks}


def paragraph_data(paragraphs: Iterable[str | Table]) -> list[str | Data]:
    return [each if isinstance(each, str) else attrs.asdict(each) for each in paragraphs]


class _View:
    """`blocks` goes with the moments and the bands of the last call of `chart`."""

    def __init__(
        self, history: History, summary: Row, clock: Clock, layout: Layout, end: int
    ) -> None:
        self._layout = layout
        self._history, self._summary, self._clock = history, summary, clock
        self._end = history.events + 1 if clock.times is None else end // NS_PER_US
        piles = (row for row in summary["growth"][:1] if row["kind"] == "blocks")
        self._growing = next(((row["name"], row.get("library", "")) for row in piles), None)

    def chart(self, most: int) -> Data:
        history, clock, chosen = self._history, self._clock, self._refusals()
        refusals = [history.failures[index] for index in chosen]
        vars(self).pop("_moments", None)  # so that two tries are never held at once
        moments = choose_moments(history, clock, most, [each.event for each in refusals])
        self._moments, self._weights = moments, moments.weights()
        self._groupings = {
            name: bands.group(
                moments, self._weights, name, self._growing if name == "line" else None
            )
            for name in bands.UNKNOWN
        }
        by_grouping = {name: grouping.bands for name, grouping in self._groupings.items()}
        if history.mapped:
            mapped = bands.mapped_band(history, moments)
            by_grouping = {name: [*own, mapped] for name, own in by_grouping.items()}
        positions = clock.positions(moments.events)
        refused_at = np.searchsorted(moments.events, [each.event for each in refusals]).tolist()
        grouping = bands.most_informative(self._groupings)
        return {
            "timed": clock.times is not None,
            "positions": positions,
            "end": max(self._end, int(positions[-1])),
            "peak": moments.peak,
            "groupings": by_grouping,
            "grouping": grouping,
            "reserved": self._reserved(most // 4),
            "steps": self._steps(most // 4),
            "refusals": [
                {"position": int(positions[moment]), "moment": moment} | self._describe(index)
                for moment, index in zip(refused_at, chosen, strict=True)
            ],
            "mappedModules": self._mapped_modules(),
            "findings": self._findings(grouping),
            "report": paragraph_data(sections.paragraphs(self._summary, self._layout)),
        }

    def blocks(self, most: int) -> Data:
        return block_data(
            self._history, self._clock, self._moments, self._weights, self._groupings, most
        )

    def _refusals(self) -> list[int]:
        """Spread over all of them, from the first to the last."""
        count = len(self._history.failures)
        return [round(at) for at in np.linspace(0, count - 1, min(count, _MOST_REFUSALS)).tolist()]

    def _describe(self, refusal: int) -> Data:
        row = self._summary["failures"][refusal]
        frames = stack_data(self._history.failures[refusal].origin)
        text = words.refusal(row)
        return {"size": row["bytes"], "fatal": row["fatal"], "text": text, "frames": frames}

    def _reserved(self, most: int) -> Data:
        positions = self._clock.positions(self._history.reserved_at)
        kept = thinned(self._history.reserved, positions, most)
        return {"positions": positions[kept], "sizes": self._history.reserved[kept]}

    def _steps(self, most: int) -> Data:
        """Every `stride`th optimizer step."""
        times = self._history.step_times[: 0 if self._clock.times is None else None]
        stride = len(times) // most + 1
        return {"positions": times[stride - 1 :: stride] // NS_PER_US, "stride": stride}

    def _mapped_modules(self) -> list[Data]:
        sizes: Counter[str] = Counter()
        for each in self._history.mapped:
            sizes[Origin(module=each.module).name("module")] += each.size
        largest = sizes.most_common(_MOST_MAPPED_MODULES)
        return [{"name": name, "size": size} for name, size in largest]

    def _findings(self, grouping: str) -> list[Data]:
        summary, lines = self._summary, self._groupings["line"]
        is_handled = summary["failures"] and not sections.is_fatal(summary)
        tiles = [findings.handled_refusal(summary)] if is_handled else []
        tiles.append(findings.peak(summary, grouping, self._moments.peak))
        target = None
        if (band := lines.wanted_band) is not None:
            # The pile is freed when a run ends normally, so it is shown at its highest.
            highest = int(lines.bands[band]["sizes"].argmax())
            target = {"grouping": "line", "moment": highest, "band": band}
        return tiles + [findings.growth(summary, target) for _ in summary["growth"][:1]]
