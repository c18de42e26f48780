"""The tables of who holds a place's memory, and of what grows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from memory.interface.sizes import format_size
from memory.recording.owners import NO_MODULE, NO_TAG
from memory.report import words
from memory.report.analyse.summary import Row
from memory.report.table import Table

MAPPED = "mapped parameters"
_TITLES = {"role": "Role", "module": "Module", "tag": "Tag", "line": "Source line"}
_UNKNOWN = {"role": "other", "module": NO_MODULE, "tag": NO_TAG}
MAIN_PART = 0.8  # a line is split by its libraries' lines unless one has this share of it


class Layout(NamedTuple):
    by: str | None = None  # only this table
    depth: int | None = None  # of the modules' paths
    top: int = 10  # rows


def tables(holders: Row, layout: Layout) -> Iterator[Table]:
    """Each has the same total, with the mapped parameters in a row of their own."""
    mapped, total = holders["mapped"], holders["bytes"] + holders["mapped"]

    def cells(nbytes: int, blocks: int | None, name: str) -> tuple[str, ...]:
        count = "" if blocks is None else f"{blocks:,}"
        return format_size(nbytes), f"{nbytes / (total or 1):.0%}", count, name

    for grouping in [layout.by] if layout.by else _TITLES:
        rows = holders[f"by_{grouping}"]
        if not rows or (not layout.by and [r["name"] for r in rows] == [_UNKNOWN.get(grouping)]):
            continue
        if grouping == "module" and layout.depth:
            rows = _rolled_up(rows, layout.depth)
        rows = [row | {"bytes": row["bytes"] - row.get("mapped", 0)} for row in rows]
        if grouping == "role":  # whose mapped bytes would repeat the last row
            rows = [row | {"mapped": 0} for row in rows if row["blocks"]]
        lines = []
        for row in shortened(rows, ("bytes", "blocks"), layout.top):
            parts = row.get("libraries", [])
            if not parts or parts[0]["bytes"] >= MAIN_PART * row["bytes"]:
                lines.append(cells(row["bytes"], row["blocks"], _name(row)))
                continue
            lines.append(cells(row["bytes"], row["blocks"], row["name"]))
            for part in shortened(parts, ("bytes", "blocks"), layout.top):
                lines.append(cells(part["bytes"], part["blocks"], f"  through {part['name']}"))
        if mapped:
            lines.append(cells(mapped, None, MAPPED))
        if len(lines) > 1:
            lines.append(cells(total, holders["blocks"], "Total"))
        yield Table(("Size", "Share", "Blocks", _TITLES[grouping]), lines)


def _rolled_up(rows: list[Row], depth: int) -> list[Row]:
    sums: dict[str, Row] = {}
    for row in rows:
        name = ".".join(row["name"].split(".")[:depth])
        whole = sums.setdefault(name, {"name": name, "bytes": 0, "blocks": 0, "mapped": 0})
        for key in ("bytes", "blocks", "mapped"):
            whole[key] += row[key]
    return sorted(sums.values(), key=lambda row: -row["bytes"])


def growth_table(rows: list[Row], top: int) -> Table:
    units = [u for u in ("step", "second") if any(row[f"bytes_per_{u}"] for row in rows)]
    lines = [
        (
            words.estimate(row, row["bytes"]),
            f"{row['blocks']:,}" if row["blocks"] else "",
            *(_rate(row, unit) for unit in units),
            _name(row),
        )
        for row in rows[:top]
    ]
    if rest := rows[top:]:
        held = format_size(sum(row["bytes"] for row in rest))
        lines.append((held, "", *("" for _ in units), f"({len(rest):,} more)"))
    return Table(("Held", "Blocks", *(f"Per {unit}" for unit in units), "Source line"), lines)


def _rate(row: Row, unit: str) -> str:
    if (nbytes := row[f"bytes_per_{unit}"]) is None:
        return ""
    if (blocks := row[f"blocks_per_{unit}"]) is None:
        return format_size(round(nbytes))
    count = f"{blocks:,.0f}" if blocks >= 100 else f"{blocks:.3g}"
    return f"{format_size(round(nbytes))} in {count} block{'s' * (count != '1')}"


def _name(row: Row) -> str:
    notes = [row[key] for key in ("role", "module") if row.get(key)]
    if row.get("kind", "blocks") != "blocks":
        notes.append(words.KINDS[row["kind"]])
    if row.get("kept_at"):
        notes.append(f"probably kept by {row['kept_at']}")
    if row.get("mapped"):
        notes.append(f"and {format_size(row['mapped'])} mapped")
    library = f", through {row['library']}" if row.get("library") else ""
    return f"{row['name']}{library}" + (f" ({', '.join(notes)})" if notes else "")


def shortened(rows: list[Row], summed: Iterable[str], top: int) -> list[Row]:
    if not (rest := rows[top:]):
        return rows
    sums = {key: sum(row[key] for row in rest) for key in summed}
    return [*rows[:top], {"name": f"({len(rest):,} more)", **sums}]
