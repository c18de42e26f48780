"""Timing one statement against another, and the table of ratios."""

import math
import operator
import statistics
import timeit
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

UNROLL = 20
# Requests go round these, since one that repeats would hit every cache.
SHAPES = [(rows, 3 + rows % 7) for rows in range(1, 201)]
MANY_SIZES = [round(64 * 16384 ** (step * 77 % 200 / 199)) for step in range(200)]  # to 1 MiB


def timer(statement, names, seconds=0.004, setup="pass"):
    """A function that runs the statement for about `seconds`, and gives the time of one run.

    The statement is compiled into an unrolled loop, since a call around it would add the same
    cost to both sides and pull every ratio towards 1.
    """
    once = min(timeit.repeat(statement, globals=names, number=1, repeat=3))
    unroll = UNROLL if once < 1e-4 else 1
    loop = timeit.Timer("\n".join([statement] * unroll), setup, globals=names)
    number = max(int(seconds / min(loop.repeat(3, 1))), 1)
    return lambda: loop.timeit(number) / (number * unroll)


class Row(NamedTuple):
    work: str
    our_times: list
    peer: str
    peer_times: list
    target: float | None

    @property
    def ratio(self):
        pairs = zip(self.our_times, self.peer_times, strict=True)
        return statistics.median(ours / theirs for ours, theirs in pairs)

    @property
    def interval(self):
        """A 95% interval for that median, from the order of the ratios."""
        ratios = sorted(map(operator.truediv, self.our_times, self.peer_times))
        low = max(math.floor(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))), 0)
        return ratios[low], ratios[~low]

    @property
    def missed(self):
        return self.target is not None and self.ratio > self.target


def duration(times):
    seconds = statistics.median(times)
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3)):
        if abs(seconds) * scale < 10_000:
            return f"{seconds * scale:,.0f} {unit}"
    return f"{seconds:.1f} s"


def show(rows):
    table = Table("Work", "Ours", "Peer", "Peer's time", "Ratio", "Target", box=box.MARKDOWN)
    for row in rows:
        verdict = "-" if row.target is None else f"≤ {row.target:g}{' MISSED' * row.missed}"
        ours, theirs = duration(row.our_times), duration(row.peer_times)
        digits = 2 if row.ratio >= 0.05 else 4
        ratio = "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(row.ratio, *row.interval, n=digits)
        table.add_row(row.work, ours, row.peer, theirs, ratio, verdict)
    Console(width=190, markup=False).print(table)
