"""The arguments of the commands that read traces.

Those import what needs NumPy as they start, so that `--help` and `run` stay quick.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from memory._errors import FormatError, PlaceError
from memory.interface.sizes import parse_size
from memory.recording import trace_file

if TYPE_CHECKING:
    from memory.report.read.history import Trace
    from memory.report.runs import Run

TRACE = "a trace of ours, or a torch CUDA snapshot"


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--place", help="only this place of the trace, as in cuda:1")
    parser.add_argument(
        "--max-size",
        metavar="SIZE",
        default=trace_file.MOST_BYTES,
        help="the largest file to read, unpacked (default: 1GiB)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_top_option(parser: argparse.ArgumentParser) -> None:
    help = "the rows of each table (default: %(default)s)"
    parser.add_argument("--top", metavar="N", type=positive, default=10, help=help)


def positive(text: str) -> int:
    if not text.isdecimal() or len(text) > 18 or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, got {text!r}")
    return int(text)


def read_trace(path: Path, arguments: argparse.Namespace) -> Trace:
    """With the histories of the chosen place alone."""
    from memory.report.read import reading

    most_bytes = parse_size(arguments.max_size, "--max-size")
    try:
        trace = reading.read(path, most_bytes)
    except FormatError as error:
        raise FormatError(f"cannot read {path}: {error}") from None
    places = dict.fromkeys(history.place for history in trace.histories)
    if trace.job and not trace.is_summary:
        places.setdefault("cpu")  # where memory that is not in blocks is reported
    if arguments.place is not None and arguments.place not in places:
        known = ", ".join(places) or "none"
        raise PlaceError(f"{path} has no {arguments.place!r}; its places are {known}")
    trace.histories = [each for each in trace.histories if arguments.place in (None, each.place)]
    trace.place = arguments.place
    return trace


@trace_file.without_collection()
def read_run(path: Path, arguments: argparse.Namespace) -> Run:
    from memory.report import runs

    return runs.run_of(str(path), read_trace(path, arguments))
