"""The command line. Each command is a module with HELP, `add_arguments` and `main`."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from memory._errors import Error
from memory.recording.owners import as_text

_COMMANDS = ("info", "run", "top", "report", "compare", "check", "replay", "build-shim")


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0; 1 for a failed check or replay; 2 for bad input. `run` keeps its own."""
    argv = sys.argv[1:] if argv is None else argv
    names = argv[:1] if argv and argv[0] in _COMMANDS else _COMMANDS  # only it is loaded then
    arguments = _parser(names).parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.command.main(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        text = str(error) if argv[0] == "build-shim" else as_text(str(error), 2000)
        print(f"memory: {text}", file=sys.stderr)
        return 2
    return status


def _load(name: str) -> ModuleType:
    return importlib.import_module(f"memory.cli.{name.replace('-', '_')}")


def _parser(names: Sequence[str] = _COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="device-memory")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in names:
        command = _load(name)
        help = command.HELP
        sub = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        sub.set_defaults(command=command)
        command.add_arguments(sub)
    return parser
