"""The trace argument that `report` and `replay` share.

They import what needs NumPy as they start, since `run` must leave loading it to the program.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from memory._errors import FormatError, PlaceError
from memory.cli.output import add_json_flag
from memory.interface.sizes import parse_size
from memory.recording import trace_file

if TYPE_CHECKING:
    from memory.report.read.history import Trace


def add_trace_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, help="a trace of ours, or a torch CUDA snapshot")
    parser.add_argument("--place", help="only this place of the trace, as in cuda:1")
    parser.add_argument(
        "--max-size",
        metavar="SIZE",
        default=trace_file.MOST_BYTES,
        help="the largest file to read, unpacked (default: 1GiB)",
    )
    add_json_flag(parser)


def read_trace(arguments: argparse.Namespace) -> Trace:
    """With the histories of the chosen place alone."""
    from memory.report.read import reading

    most_bytes = parse_size(arguments.max_size, "--max-size")
    try:
        trace = reading.read(arguments.trace, most_bytes)
    except FormatError as error:
        raise FormatError(f"cannot read {arguments.trace}: {error}") from None
    places = dict.fromkeys(history.place for history in trace.histories)
    if arguments.place is not None and arguments.place not in places:
        known = ", ".join(places) or "none"
        raise PlaceError(f"the trace has no {arguments.place!r}; its places are {known}")
    trace.histories = [each for each in trace.histories if arguments.place in (None, each.place)]
    if not places and not arguments.json:
        print("The trace has no blocks and no events.")
    return trace
