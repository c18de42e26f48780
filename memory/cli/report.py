"""`device-memory report`."""

from __future__ import annotations

import argparse
import functools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from memory._errors import InvalidValueError
from memory.cli import trace_input
from memory.recording import outputs, trace_file
from memory.recording.owners import GROUPINGS, as_text

if TYPE_CHECKING:
    from memory.report.runs import Run

HELP = "say where the memory of a trace went"
_PAGE_MARK, _PAGE_HEAD = b"<title>Memory report: ", 1 << 16
_MOST_READERS = 4  # each may take over a GiB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", type=Path, nargs="+", help=f"{trace_input.TRACE}; or one for each rank")
    add("--html", metavar="FILE", type=Path, help="also write a page with a chart")
    add("--by", choices=GROUPINGS, help="show only this table of the holders")
    add("--depth", metavar="N", type=trace_input.positive, help="cut modules' paths to N names")
    trace_input.add_top_option(parser)
    trace_input.add_reading_options(parser)


@trace_file.without_collection()
def main(arguments: argparse.Namespace) -> int:
    from memory.report import sections, terminal
    from memory.report.analyse.summary import summarize
    from memory.report.holders import Layout
    from memory.report.ranks import Ranks

    paths, page = arguments.trace, arguments.html
    if page is not None:
        if page.is_file() and any(each.exists() and page.samefile(each) for each in paths):
            raise InvalidValueError(f"--html would overwrite the trace, {page}")
        outputs.refuse_other_kind(page, "--html", _is_page, "page of ours")
    path, ranks = paths[0], None
    if len(paths) > 1:
        runs = _read_all(paths, arguments)
        ranks = Ranks(runs)
        path = next(p for p, run in zip(paths, runs, strict=True) if run is ranks.ordered[0])
    trace = trace_input.read_trace(path, arguments)
    summaries = ranks.ordered[0].summaries if ranks else summarize(trace)
    layout = Layout(arguments.by, arguments.depth, arguments.top)
    if page is not None:
        from memory.report.page import document

        text = document.render(as_text(path.name), trace, summaries, layout._replace(by=None))
        with outputs.replacing(page) as file:
            file.write(text.encode())
        if outputs.descriptor_of(page) == 1 and not arguments.json:
            return 0  # the text would spoil the page
    if arguments.json:
        if ranks:
            summaries = [row | {"file": run.name} for run in ranks.ordered for row in run.summaries]
        print(json.dumps(summaries, indent=2))
        return 0
    if ranks:
        terminal.show(None, ranks.paragraphs(layout.top))
        terminal.show(ranks.ordered[0].name, [])
    for title, items in sections.sections(trace, summaries, layout):
        terminal.show(title, items)
    return 0


def _read_all(paths: list[Path], arguments: argparse.Namespace) -> list[Run]:
    from concurrent.futures import ProcessPoolExecutor

    for path in paths:
        if path.exists() and not path.is_file():
            raise InvalidValueError(f"of several traces each must be a file, and {path} is not")
    options = argparse.Namespace(place=arguments.place, max_size=arguments.max_size)
    read = functools.partial(trace_input.read_run, arguments=options)
    readers = min(len(os.sched_getaffinity(0)), _MOST_READERS, len(paths) // 8)
    if readers < 2:
        return list(map(read, paths))
    with ProcessPoolExecutor(readers) as processes:
        return list(processes.map(read, paths, chunksize=4))


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_PAGE_HEAD)
    return head[:15].lower() == b"<!doctype html>" and _PAGE_MARK in head
