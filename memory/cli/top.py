"""`device-memory top`."""

from __future__ import annotations

import argparse
import contextlib
import time
from pathlib import Path
from typing import TYPE_CHECKING

from memory._errors import FormatError
from memory.recording.owners import as_text

if TYPE_CHECKING:
    from rich.console import Console, Group

    from memory.report.read.following import Follower

HELP = "watch a running job, through its trace or its summary"
_PAUSE, _SILENCE = 1.0, 15.0  # seconds
_OTHER_LINES = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the file of `run --record` or `run --summary`")
    parser.add_argument("--once", action="store_true", help="print one screen, as into a pipe")


def main(arguments: argparse.Namespace) -> int:
    from rich.live import Live

    from memory.report.read.following import Follower
    from memory.report.terminal import new_console

    console, follower, name = new_console(), Follower(arguments.file), as_text(str(arguments.file))
    try:
        follower.read()
        if console.file.isatty() and not arguments.once and not follower.has_ended:
            live = Live(console=console, screen=True, auto_refresh=False)
            with contextlib.suppress(KeyboardInterrupt), live:
                while not follower.has_ended:
                    live.update(_screen(name, follower, console, console.height), refresh=True)
                    time.sleep(_PAUSE)
                    follower.read()
    except FormatError as error:
        raise FormatError(f"cannot follow {name}: {error}") from None
    console.print(_screen(name, follower, console, 10_000))
    return 0


def _screen(name: str, follower: Follower, console: Console, height: int) -> Group:
    from rich.console import Group
    from rich.text import Text

    from memory._native.watch import container_size
    from memory.report import live, terminal, words

    silence = time.time() - follower.written_at
    if follower.has_ended:
        state = "; ".join(["the run has ended", *follower.ending]) + ". `report` says what grew."
    elif silence > _SILENCE:
        state = f"nothing written for {words.duration(silence * 1e9)}, so it may have been killed"
    else:
        state = "running"
    container = container_size() if state == "running" else None
    samples = follower.samples[-1:] if follower.has_ended else follower.samples
    items = (
        live.screen(samples, container, height - _OTHER_LINES, console.width >= 80)
        if samples
        else ["It has no figures yet."]
    )
    parts = (Text(each) if isinstance(each, str) else terminal.drawn(each) for each in items)
    return Group(Text(f"{name}: {state}", style="bold"), *parts)
