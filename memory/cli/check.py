"""`device-memory check`: a gate for CI."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from memory._errors import InvalidValueError
from memory.cli import trace_input
from memory.interface.sizes import format_size, parse_size

if TYPE_CHECKING:
    from memory.report.runs import Change, Run

HELP = "fail on a peak, on growth, or against a baseline"
_JOBS_NOISE = 8 << 20  # by which the job's peak differs from run to run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, help="a trace, a snapshot or a summary")
    add("--max-peak", metavar="SIZE", help="of the job's use, or with --place of that place")
    add("--no-growth", action="store_true", help="fail if anything piles up")
    add("--baseline", metavar="FILE", type=Path, help="fail if a peak is above this run's")
    add("--tolerance", metavar="PERCENT", default="5%", help="for --baseline (default: 5%%)")
    trace_input.add_top_option(parser)
    trace_input.add_reading_options(parser)


def main(arguments: argparse.Namespace) -> int:
    from memory.report import runs, terminal

    if arguments.max_peak is None and not arguments.no_growth and arguments.baseline is None:
        raise InvalidValueError("nothing to check; give --max-peak, --no-growth or --baseline")
    if not re.fullmatch(r"\d+(\.\d+)?%", arguments.tolerance):
        raise InvalidValueError(f"--tolerance must be like 5%, got {arguments.tolerance!r}")
    most = None if arguments.max_peak is None else parse_size(arguments.max_peak, "--max-peak")
    run, changes = trace_input.read_run(arguments.file, arguments), []
    if not run.peaks:
        raise InvalidValueError(f"{run.name} has no figures to check")
    if arguments.no_growth and run.is_summary:
        raise InvalidValueError(f"--no-growth needs a trace, and {run.name} is a summary")
    failures = [f"the run did not end well: {run.failure}"] if run.failure else []
    if most is not None:
        failures += _over(run, most, arguments.place)
    if arguments.no_growth:
        failures += map(runs.growth_sentence, run.growth)
    if arguments.baseline is not None:
        baseline = trace_input.read_run(arguments.baseline, arguments)
        if not (changes := runs.changes(baseline, run)):
            raise InvalidValueError(f"{run.name} and {baseline.name} have no peak in common")
        failures += _above(changes, float(arguments.tolerance[:-1]) / 100, arguments.place)
    if arguments.json:
        found = {"passed": not failures, "failures": failures, "peaks": run.peaks}
        print(json.dumps(found | {"changes": [each._asdict() for each in changes]}, indent=2))
    elif failures:
        terminal.show(None, [f"Failed: {each}." for each in failures[: arguments.top]])
        terminal.show(None, runs.tables(changes, arguments.top))
    else:
        peaks = ", ".join(f"{name} {format_size(n)}" for name, n in run.peaks.items())
        terminal.show(None, [f"Passed. Peaks: {peaks}."])
    return int(bool(failures))


def _over(run: Run, most: int, place: str | None) -> Iterator[str]:
    """With no place named, neither the job nor any device may be over it."""
    from memory.report.runs import JOB

    peaks = {name: n for name, n in run.peaks.items() if n > most and place in (None, name)}
    for name, nbytes in peaks.items():
        lines = {key: n for key, n in run.sizes["line"].items() if name in (JOB, key[0])}
        text = f"the peak of {name} is {format_size(nbytes)}, over {format_size(most)}"
        if lines:
            key = max(lines, key=lines.__getitem__)
            text += f"; the largest line is {key[1]}, with {format_size(lines[key])}"
        yield text


def _above(changes: list[Change], tolerance: float, place: str | None) -> Iterator[str]:
    from memory.report.runs import JOB, difference

    has_job = any(each.name == JOB for each in changes)
    for each in changes:
        # It is part of the job's, varies with a loader's timing, and rises when data is shared.
        if each.name == "shared" and has_job and place is None:
            continue
        most = each.before * (1 + tolerance) + _JOBS_NOISE * (each.name == JOB)
        if each.kind == "peak" and place in (None, each.name) and each.after > most:
            change = difference(each.before, each.after)
            yield f"the peak of {each.name} is {format_size(each.after)}, {change} on the baseline"
