"""The command line. Each command is a module with HELP, `add_arguments` and `main`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from memory._errors import Error
from memory.cli import build_shim, info, replay, report, run
from memory.cli.program import run_program
from memory.recording.owners import as_text

_COMMANDS = {"info": info, "run": run, "report": report, "replay": replay, "build-shim": build_shim}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0, or 1 when a replay does not fit, or 2 for bad input. `run` keeps its own."""
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.command.main(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        text = str(error) if arguments.command is build_shim else as_text(str(error), 2000)
        print(f"memory: {text}", file=sys.stderr)
        return 2
    if arguments.command is run:  # out here, since the program's errors are its own
        target, *args = arguments.program
        return run_program(target, args, arguments.module)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="device-memory")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        help = command.HELP
        sub = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        sub.set_defaults(command=command)
        command.add_arguments(sub)
    return parser
