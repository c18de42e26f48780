"""A run in the figures that can be set beside another's: its peaks, and their parts."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from memory.interface.sizes import format_size
from memory.recording.owners import as_text
from memory.report import sections, words
from memory.report.analyse.summary import Row, job_peak, summarize
from memory.report.read.history import JobSample, Trace
from memory.report.table import Table

JOB = "the job"
_LINE = re.compile(r"(.*):(\d+) in (.*)", re.DOTALL)
_RANK = re.compile(r", rank \d+$")
_LEAST_SHARE = 0.005  # of the peak, for a change to be shown
_NEAR_THE_PEAK = 0.8
_TITLES = {"peak": "Peak of", "role": "Role", "line": "Source line", "process": "Process"}
_Sizes = dict[tuple[str, str], int]  # by where, and by name


class Run(NamedTuple):
    name: str
    summaries: list[Row]
    sizes: dict[str, _Sizes]  # for each of _TITLES
    failure: str | None  # how it ended, if not well
    is_out_of_memory: bool  # a refusal has ended it, or the OOM killer one of its processes
    is_summary: bool

    @property
    def peaks(self) -> dict[str, int]:
        return {name: nbytes for (_, name), nbytes in self.sizes["peak"].items()}

    @property
    def growth(self) -> list[Row]:
        rows = [row | {"of": words.heading(s)} for s in self.summaries for row in s["growth"]]
        return sorted(rows, key=lambda row: -row["bytes"])


class Change(NamedTuple):
    kind: str  # one of _TITLES
    where: str
    name: str
    before: int
    after: int


def run_of(name: str, trace: Trace) -> Run:
    summaries = summarize(trace)
    sizes: dict[str, _Sizes] = {kind: Counter() for kind in _TITLES}
    peak = job_peak(trace)
    if peak:
        sizes["peak"]["", JOB] = peak.used
        for each in peak.processes:
            sizes["process"]["", _RANK.sub("", each["name"])] += each["resident"]
        sizes["line"] = _sampled_lines_at_peak(trace)
    # Of each place, the process that has the most there.
    largest = {each["place"]: each for each in sorted(summaries, key=sections.weight)}
    for place, summary in () if trace.is_summary else largest.items():
        sizes["peak"]["", place] = summary["peak"]["bytes"]
        for kind in ("role", "line"):
            for row in summary["peak"][f"by_{kind}"]:
                sizes[kind][place, row["name"]] = row["bytes"]
    failure = _failure(trace, summaries)
    is_oom = any(map(sections.is_fatal, summaries)) or any(d.by_oom_killer for d in trace.deaths)
    return Run(as_text(name), summaries, sizes, failure, is_oom, trace.is_summary)


def _sampled_lines_at_peak(trace: Trace) -> _Sizes:
    """The job's use lags behind its lines, so its peak can fall after the program has freed them.
    Of the samples near the peak or just before, this takes the one in which they hold the most."""
    near = _NEAR_THE_PEAK * max((sample.used for sample in trace.job), default=0)
    high = {at for at, sample in enumerate(trace.job) if sample.used >= near}
    moments = (_sampled_lines(each) for at, each in enumerate(trace.job) if {at, at + 1} & high)
    return max(moments, key=lambda lines: sum(lines.values()), default=Counter())


def _sampled_lines(sample: JobSample) -> _Sizes:
    lines: _Sizes = Counter()
    for detail in sample.details.values():
        for site, nbytes in detail.sites.items():
            if site.kind in ("python", "native") and site.origin.frames:
                lines[words.KINDS[site.kind], site.origin.line] += nbytes
    return lines


def _failure(trace: Trace, summaries: list[Row]) -> str | None:
    if fatal := next(filter(sections.is_fatal, summaries), None):
        return f"it ran out of memory, {words.refusal(fatal['failures'][-1]).rstrip('.')}"
    if trace.ending:
        return trace.ending[0].rstrip(".")
    if trace.cut_short:
        return "it was cut short, or is still going"
    return f"its exit status was {trace.status}" if trace.status else None


def changes(before: Run, after: Run) -> list[Change]:
    """The peaks, and the parts that differ notably. Only what both files have is compared."""
    least = _LEAST_SHARE * min(
        filter(None, [*before.peaks.values(), *after.peaks.values()]), default=0
    )
    found = []
    for kind in _TITLES:
        old, new = before.sizes[kind], after.sizes[kind]
        if kind == "line":
            old = _renumbered(old, new)
        keys = {*old, *new}
        if before.is_summary or after.is_summary:
            keys = keys if kind == "process" else old.keys() & new.keys()
        if (JOB in before.peaks) != (JOB in after.peaks):  # a snapshot has no job
            keys = set() if kind == "process" else keys - {("", JOB)}
        rows = [Change(kind, *key, old.get(key, 0), new.get(key, 0)) for key in sorted(keys)]
        rows.sort(key=lambda row: -abs(row.after - row.before))
        found += [
            row
            for row in rows
            if kind == "peak" or abs(row.after - row.before) > _noise(row, least)
        ]
    return found


def _noise(change: Change, least: float) -> float:
    """Resident memory and sampled lines differ from run to run, and blocks do not."""
    is_measured = change.kind == "process" or change.where in words.KINDS.values()
    return max(least, 4 << 20, change.before / 10) if is_measured else least


def _renumbered(old: _Sizes, new: _Sizes) -> _Sizes:
    """An edit moves the lines below it. So in each function, lines of equal size are paired, then
    those of equal number, and then the rest in their order."""

    def by_function(sizes: _Sizes) -> dict[tuple[str, str, str], list[tuple[str, str]]]:
        found = defaultdict(list)
        matches = [(match, key) for key in sizes if (match := _LINE.fullmatch(key[1]))]
        for match, key in sorted(matches, key=lambda pair: int(pair[0][2])):
            found[key[0], match[1], match[3]].append(key)
        return found

    moved, targets = {}, by_function(new)
    for function, keys in by_function(old).items():
        left = targets[function]
        for tests in ((True, True), (True, False), (False, True), (False, False)):
            for key in (key for key in keys if key not in moved):
                alike = (k for k in left if (new[k] == old[key], k == key) == tests)
                if (target := next(alike, None)) is not None:
                    moved[key] = target
                    left.remove(target)
    renumbered: _Sizes = Counter()
    for key, nbytes in old.items():
        renumbered[moved.get(key, key)] += nbytes
    return renumbered


def tables(found: list[Change], top: int) -> Iterable[Table]:
    for kind, title in _TITLES.items():
        rows = [
            (
                format_size(each.before),
                format_size(each.after),
                difference(each.before, each.after),
                each.name + f" ({each.where})" * bool(each.where),
            )
            for each in found
            if each.kind == kind
        ]
        if rest := rows[top:]:
            rows[top:] = [("", "", "", f"({len(rest):,} more)")]
        if rows:
            yield Table(("Before", "After", "Change", title), rows)


def difference(before: int, after: int) -> str:
    share = f" ({after / before - 1:+.0%})" if before else ""
    return f"{'-' if after < before else '+'}{format_size(abs(after - before))}{share}"


def growth_sentence(row: Row) -> str:
    held = words.estimate(row, row["bytes"])
    return f"{row['name']} has piled up {held} of {words.KINDS[row['kind']]}, on {row['of']}"
