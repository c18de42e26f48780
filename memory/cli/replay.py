"""`device-memory replay`."""

import argparse
import json

from memory.cli.output import new_console, show
from memory.cli.trace_input import add_trace_arguments, read_trace
from memory.interface.sizes import parse_size
from memory.recording import trace_file

HELP = "run a trace through an allocator, without its memory"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--capacity", metavar="SIZE", help="the size of each device, as in 24GiB")
    parser.add_argument(
        "--strategy",
        choices=("pool", "torch", "direct"),
        help="how blocks are cached (default: torch for CUDA and XPU, and otherwise pool)",
    )
    add_trace_arguments(parser)


@trace_file.without_collection()
def main(arguments: argparse.Namespace) -> int:
    from rich.progress import Progress

    from memory.report import replay, sections

    capacity = None if arguments.capacity is None else parse_size(arguments.capacity, "--capacity")
    console = new_console(stderr=True)
    with Progress(
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    ) as progress:
        task = progress.add_task("Reading", total=None)
        trace = read_trace(arguments)
        places = trace.histories
        total = sum(len(each.born) + int((each.died < each.events).sum()) for each in places)
        progress.update(task, description="Replaying", total=total)
        results = [
            replay.replay(
                history, capacity, arguments.strategy, lambda n: progress.advance(task, n)
            )
            for history in places
        ]
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        show(None, sections.cautions(trace))
        show(None, [line for result in results for line in replay.describe(result)])
    return 0 if all(result["fits"] for result in results) else 1
