"""Several runs of one program, such as the ranks of a job: which one differs, and how."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable

from memory.interface.sizes import format_size
from memory.report import runs
from memory.report.runs import Run
from memory.report.table import Table

_ALIKE = 0.05  # the share by which a peak may differ from the median
_SMALL = 16 << 20  # what a smaller peak is taken to be, so that it does not decide


class Ranks:
    def __init__(self, all_runs: list[Run]) -> None:
        names = dict.fromkeys(name for run in all_runs for name in run.peaks)
        self._medians = {
            name: statistics.median_low(r.peaks[name] for r in all_runs if name in r.peaks)
            for name in names
        }
        self._endings = Counter(map(_kind_of_ending, all_runs))
        self._growing = Counter(name for run in all_runs for name in _growing_lines(run))
        self._count = len(all_runs)
        self.ordered = sorted(all_runs, key=self._oddness, reverse=True)

    def _deviation(self, run: Run) -> float:
        return max(
            (
                abs(n - self._medians[k]) / max(self._medians[k], _SMALL)
                for k, n in run.peaks.items()
            ),
            default=0,
        )

    def _oddness(self, run: Run) -> tuple[bool, bool, bool, float]:
        """Where one rank runs out of memory, the others usually fail too, in another way."""
        is_rare = 2 * self._endings[_kind_of_ending(run)] <= self._count
        grows_alone = any(2 * self._growing[name] <= self._count for name in _growing_lines(run))
        is_oom = _kind_of_ending(run) == "memory"
        return is_rare and is_oom, is_rare and bool(run.failure), grows_alone, self._deviation(run)

    def paragraphs(self, top: int) -> Iterable[str | Table]:
        odd, usual = (
            self.ordered[0],
            self.ordered[(self._count + 1) // 2 if self._count > 2 else -1],
        )
        _, ends_alone, grows_alone, deviation = self._oddness(odd)
        if not (ends_alone or grows_alone or deviation > _ALIKE):
            yield f"The {self._count:,} files are alike: their peaks are within {_ALIKE:.0%}."
        else:
            yield f"Of {self._count:,} files, {odd.name} differs most."
            if ends_alone:
                yield f"It ended differently: {odd.failure}."
            if grows_alone:
                row = min(odd.growth, key=lambda row: self._growing[row["name"]])
                yield f"In it, {runs.growth_sentence(row)}."
            yield f"From {usual.name}, which is typical, to it:"
            yield from runs.tables(runs.changes(usual, odd), top)
        rows = [
            (format_size(max(run.peaks.values(), default=0)), run.name, _note(run))
            for run in self.ordered[:top]
        ]
        if rest := self.ordered[top:]:
            highest = max(max(run.peaks.values(), default=0) for run in rest)
            rows.append((format_size(highest), f"(the highest of {len(rest):,} more)", ""))
        yield Table(("Peak", "File", "Note"), rows)


def _kind_of_ending(run: Run) -> str:
    if run.failure is None:
        return "well"
    return "memory" if run.is_out_of_memory else "other"


def _growing_lines(run: Run) -> set[str]:
    return {row["name"] for row in run.growth}


def _note(run: Run) -> str:
    growth = f"{run.growth[0]['name']} grows" if run.growth else None
    return "; ".join(filter(None, (run.failure, growth)))
