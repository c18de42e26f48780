"""`device-memory replay`."""

import argparse
import json
import sys
from pathlib import Path

from memory.cli.trace_input import TRACE, add_reading_options, read_trace
from memory.interface.kinds import HOST
from memory.interface.sizes import parse_size
from memory.recording import trace_file

HELP = "run a trace through an allocator, without its memory"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, help=TRACE)
    parser.add_argument("--capacity", metavar="SIZE", help="the size of each device, as in 24GiB")
    parser.add_argument(
        "--strategy",
        choices=("pool", "torch", "direct"),
        help="how blocks are cached (default: torch for CUDA and XPU, and otherwise pool)",
    )
    add_reading_options(parser)


@trace_file.without_collection()
def main(arguments: argparse.Namespace) -> int:
    from rich.progress import Progress

    from memory.report import replay, sections
    from memory.report.terminal import new_console, show

    capacity = None if arguments.capacity is None else parse_size(arguments.capacity, "--capacity")
    console = new_console(sys.stderr)
    with Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    ) as progress:
        task = progress.add_task("Reading", total=None)
        trace = read_trace(arguments.trace, arguments)
        places = trace.histories
        total = sum(len(each.born) + int((each.died < each.events).sum()) for each in places)
        progress.update(task, description="Replaying", total=total)
        results = [
            replay.replay(
                history, capacity, arguments.strategy, lambda n: progress.advance(task, n)
            )
            for history in places
        ]
    # Without --place, the capacity is also that of the machine.
    excess = None if arguments.place else replay.job_excess(trace, capacity)
    for result in results:
        if excess and result["place"] in HOST:
            result |= {"fits": False, "job_peak": excess}
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        show(None, sections.cautions(trace))
        if excess and capacity is not None:
            show(None, [replay.describe_excess(excess, capacity)])
        elif not results:
            print("The trace has no blocks and no events.")
        show(None, [line for result in results for line in replay.describe(result)])
    return 0 if not excess and all(result["fits"] for result in results) else 1
