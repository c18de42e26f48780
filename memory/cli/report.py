"""`device-memory report`."""

import argparse
import json
from pathlib import Path

from memory._errors import InvalidValueError
from memory.cli.output import show
from memory.cli.trace_input import add_trace_arguments, read_trace
from memory.recording import outputs, trace_file
from memory.recording.owners import GROUPINGS, as_text

HELP = "say where the memory of a trace went"
_PAGE_MARK, _PAGE_HEAD = b"<title>Memory report: ", 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write a page with a chart")
    parser.add_argument("--by", choices=GROUPINGS, help="show only this table of the holders")
    add_trace_arguments(parser)


@trace_file.without_collection()
def main(arguments: argparse.Namespace) -> int:
    from memory.report import sections

    if arguments.html is not None:
        if arguments.html.is_file() and arguments.html.samefile(arguments.trace):
            raise InvalidValueError(f"--html would overwrite the trace, {arguments.trace}")
        outputs.refuse_other_kind(arguments.html, "--html", _is_page, "page of ours")
    trace = read_trace(arguments)
    summaries = sections.summarize(trace)
    if arguments.html is not None:
        from memory.report.page import document

        text = document.render(as_text(arguments.trace.name), trace, summaries)
        with outputs.replacing(arguments.html) as file:
            file.write(text.encode())
        if outputs.descriptor_of(arguments.html) == 1 and not arguments.json:
            return 0  # the text would spoil the page
    if arguments.json:
        print(json.dumps(summaries, indent=2))
        return 0
    for title, items in sections.sections(trace, summaries, arguments.by):
        show(title, items)
    return 0


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_PAGE_HEAD)
    return head[:15].lower() == b"<!doctype html>" and _PAGE_MARK in head
