"""What `run` says when the command has ended."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from memory.interface.sizes import format_size
from memory.recording.owners import as_text, signal_name
from memory.recording.spill_words import describe_spill

Data = dict[str, Any]
_MOST_PROCESSES, _MOST_FILES, _SMALLEST_FILE = 8, 3, 16 << 20
_MOST_LINES = 5
_UNNAMED = re.compile(r"/(#|\.device-memory-)\d+ \(deleted\)$")
_CONTAINER = {
    "other_processes": "other processes",
    "tmpfs": "files in a tmpfs",
    "locked_files": "locked files",
    "kernel": "the kernel",
    "supervisor": "the supervisor",
}


def ending(history: Data, status: int, command: int) -> Iterator[str]:
    """Nothing, if all processes ended by themselves."""
    kills = history["kills"] or []
    for kill in kills:
        yield f"the OOM killer ended {_label(kill)}, {kill['time'] / 1e9:,.1f} s in"
    if not os.WIFSIGNALED(status) or any(kill["pid"] == command for kill in kills):
        return
    name = signal_name(os.WTERMSIG(status))
    if name != "SIGKILL":
        yield f"the command was ended by {name}"
    elif history["kills"] is None:
        yield "the command was ended by SIGKILL. This system does not count the OOM killer's kills."
    else:
        yield "the command was ended by SIGKILL, and not by the kernel's OOM killer"


def describe(history: Data, records_or_limits: bool) -> Iterator[str]:
    peak = history["peak"]
    before = history["kills"][0]["before"] if history["kills"] else None
    if before is not None:
        yield f"just before, the job had {_totals(before)}"
        yield from _holders(before)
    yield f"job peak {_totals(peak)}"
    if before is None or peak["used"] > 1.05 * before["used"]:
        yield from _holders(peak)
    if (spill := history["last"]["spill"]) and spill["total"]:
        yield describe_spill(spill)
        for line, nbytes in list(spill["lines"].items())[:_MOST_LINES]:
            yield f"  {format_size(nbytes)} from {as_text(line)}"
    if history["past_soft_limit"] and (soft := history["last"]["soft_limit"]) is not None:
        yield f"the job passed its soft limit of {format_size(soft)}"
    unjoined = history["unjoined"] if records_or_limits else []
    for each in sorted(unjoined, key=lambda each: -each["used"])[:_MOST_PROCESSES]:
        yield (
            f"{_label(each)} used up to {format_size(each['used'])} without the library: "
            "it was counted, but could not be refused or traced"
        )
    if left := history["left_running"]:
        yield (
            f"{left} process{'es are' if left > 1 else ' is'} left running. The job has ended, so "
            "nothing more is recorded, and only those that had joined stay under a limit."
        )


def _label(process: Data) -> str:
    return f"{as_text(process['name'])} (pid {process['pid']})"


def _totals(job: Data) -> str:
    count = len(job["processes"])
    limit = "" if job["limit"] is None else f" of a limit of {format_size(job['limit'])}"
    return (
        f"{format_size(job['used'])} used{limit}; {format_size(job['resident'])} resident in "
        f"{count} process{'es' * (count != 1)}"
    )


def _holders(job: Data) -> Iterator[str]:
    largest = sorted(job["processes"], key=lambda each: -each["resident"])
    for each in largest[:_MOST_PROCESSES]:
        yield f"  {_label(each)}: {_parts(each)}"
    if rest := largest[_MOST_PROCESSES:]:
        yield f"  {len(rest)} more: {format_size(sum(each['resident'] for each in rest))}"
    for key, word in (("largest_files", "mapped"), ("overwritten_files", "overwritten")):
        files = sum((Counter(each[key]) for each in largest), Counter[str]())
        for path in [path for path in files if _UNNAMED.search(path)]:
            files["unnamed files, as spilled blocks and the place disk have"] += files.pop(path)
        for path, nbytes in files.most_common(_MOST_FILES):
            if nbytes >= _SMALLEST_FILE:
                yield f"  {word}: {format_size(nbytes)} of {as_text(path)}"
    if parts := [f"{format_size(n)} {_CONTAINER[key]}" for key, n in job["container"].items() if n]:
        yield f"  also in the container: {', '.join(parts)}"
    if (copied := sum(each["copied"] for each in largest)) >= max(job["used"] // 10, 64 << 20):
        yield (
            f"  forks have copied {format_size(copied)} of their parents' objects by reading them. "
            "A memory.SharedList is not copied."
        )
    if unknown := unattributed(job):
        yield (
            f"  cannot attribute {format_size(unknown)} ({unknown / job['resident']:.0%}): "
            "Python objects, and libraries' own memory"
        )


def _parts(process: Data) -> str:
    size = {key: format_size(value) for key, value in process.items() if type(value) is int}
    arrow = f" ({size['arrow']} in Arrow's pool)" if process["arrow"] else ""
    return (
        f"{size['resident']} = {size['pool']} pool ({size['allocated']} allocated) + "
        f"{size['shared']} shared + {size['mapped_files']} mapped files + "
        f"{size['other']} other{arrow}"
    )


def unattributed(job: Data) -> int:
    return sum(max(each["other"] - (each["arrow"] or 0), 0) for each in job["processes"])


def closings(texts: list[str], peak: Data) -> Iterator[str]:
    """Each is a process's name, and then its lines. The name is left out for the only large one."""
    largest = max(peak["processes"], key=lambda each: each["resident"], default={"name": ""})
    for text in texts:
        name, *lines = text.split("\n")
        label = "" if len(texts) == 1 and name == largest["name"] else f"{name}: "
        yield from (as_text(label + line) for line in lines)
