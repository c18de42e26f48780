"""Prints paragraphs and tables."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import TextIO

import rich.box
import rich.table
from rich.console import Console

from memory.report.table import NUMERIC, Table


def new_console(file: TextIO | None = None) -> Console:
    plain = False if isinstance(file, io.StringIO) else None  # whatever FORCE_COLOR says
    console = Console(
        file=file,
        markup=False,
        highlight=False,
        emoji=False,
        force_jupyter=False,
        force_terminal=plain,
    )
    if not console.is_terminal:
        console.width = 200
    return console


def drawn(table: Table) -> rich.table.Table:
    made = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for name in table.header:
        numeric = name in NUMERIC
        made.add_column(
            name, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold"
        )
    for row in table.rows:
        made.add_row(*row)
    return made


def show(title: str | None, items: Iterable[str | Table], file: TextIO | None = None) -> None:
    console = new_console(file)
    if title is not None:
        console.print(title, style="bold")
    for item in items:
        if isinstance(item, str):
            console.print(item, soft_wrap=not console.is_terminal)
        else:
            console.print(drawn(item))
