"""Printing paragraphs and tables, or JSON."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

from memory.report.table import NUMERIC, Table

if TYPE_CHECKING:
    from rich.console import Console


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def new_console(stderr: bool = False) -> Console:
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def show(title: str | None, items: Iterable[str | Table]) -> None:
    import rich.box
    import rich.table

    console = new_console()
    if title is not None:
        console.print(title, style="bold")
    for item in items:
        if isinstance(item, str):
            console.print(item, soft_wrap=not console.is_terminal)
            continue
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
        for name in item.header:
            numeric = name in NUMERIC
            table.add_column(
                name, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold"
            )
        for row in item.rows:
            table.add_row(*row)
        console.print(table)
