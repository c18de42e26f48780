"""`device-memory compare`."""

import argparse
import json
from pathlib import Path

from memory._errors import InvalidValueError
from memory.cli import trace_input

HELP = "say what has changed between two runs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("before", "after"):
        parser.add_argument(name, type=Path, help="a trace, a snapshot or a summary")
    trace_input.add_top_option(parser)
    trace_input.add_reading_options(parser)


def main(arguments: argparse.Namespace) -> int:
    from memory.report import runs, terminal

    before, after = (
        trace_input.read_run(p, arguments) for p in (arguments.before, arguments.after)
    )
    if not (changes := runs.changes(before, after)):
        raise InvalidValueError(f"{before.name} and {after.name} have no peak in common")
    if arguments.json:
        found: dict[str, object] = {"changes": [each._asdict() for each in changes]}
        for key, run in (("before", before), ("after", after)):
            found[key] = {"failure": run.failure, "growth": run.growth}
        print(json.dumps(found, indent=2))
        return 0
    for run in (before, after):
        notes = [run.failure, *map(runs.growth_sentence, run.growth[: arguments.top])]
        terminal.show(None, [f"In {run.name}, {note}." for note in notes if note])
    terminal.show(None, runs.tables(changes, arguments.top))
    return 0
