"""`device-memory info`."""

import argparse
import json
from typing import Any

import attrs

import memory
from memory.interface.functions import places
from memory.interface.sizes import format_size
from memory.report.table import Table
from memory.report.terminal import show

HELP = "list the places"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(arguments: argparse.Namespace) -> int:
    memory.init()
    rows = []
    for place in places():
        row: dict[str, Any] = {"place": str(place), "free_memory": None}
        try:
            row |= attrs.asdict(memory.device_info(place)) | {"place": str(place)}
            row["free_memory"] = memory.usage(place).free
        except RuntimeError as error:  # one broken card should not hide the rest
            row["error"] = str(error)
        rows.append(row)
    if arguments.json:
        print(json.dumps(rows, indent=2))
        return 0
    header = ("Place", "Name", "Architecture", "Free", "Total", "Toolkit")
    cells = [
        (
            row["place"],
            row.get("name") or row["error"],
            row.get("architecture", "-"),
            *(
                "-" if row.get(key) is None else format_size(row[key])
                for key in ("free_memory", "total_memory")
            ),
            row.get("toolkit") or "-",
        )
        for row in rows
    ]
    show(None, [Table(header, cells)])
    return 0
