"""What `run` says when the program has ended."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from memory.interface.records import JobStats, ProcessStats
from memory.interface.sizes import format_size
from memory.recording import outputs
from memory.recording.owners import as_text

_MOST_PROCESSES, _MOST_FILES, _SMALLEST_FILE = 8, 3, 16 << 20


def describe(job: JobStats) -> Iterator[str]:
    count = len(job.processes)
    limit = "" if job.limit is None else f" of a limit of {format_size(job.limit)}"
    yield (
        f"job peak {format_size(job.peak)} used{limit}; {format_size(job.resident)} resident in "
        f"{count} process{'es' * (count != 1)}"
    )
    largest = sorted(job.processes, key=lambda each: -each.resident)
    for each in largest[:_MOST_PROCESSES]:
        yield f"  {as_text(each.name)} (pid {each.pid}): {_parts(each)}"
    if rest := largest[_MOST_PROCESSES:]:
        yield f"  {len(rest)} more: {format_size(sum(each.resident for each in rest))}"
    files = sum((Counter(each.largest_files) for each in job.processes), Counter[str]())
    for path, nbytes in files.most_common(_MOST_FILES):
        if nbytes >= _SMALLEST_FILE:
            yield f"  mapped: {format_size(nbytes)} of {as_text(path)}"
    unknown = unattributed(job)
    yield (
        f"  cannot attribute {format_size(unknown)} ({unknown / (job.resident or 1):.0%}): "
        "Python objects, and libraries' own memory"
    )


def _parts(process: ProcessStats) -> str:
    arrow = f" ({format_size(process.arrow)} in Arrow's pool)" if process.arrow else ""
    return (
        f"{format_size(process.resident)} = {format_size(process.pool)} pool "
        f"({format_size(process.allocated)} allocated) + {format_size(process.shared)} shared + "
        f"{format_size(process.mapped_files)} mapped files + "
        f"{format_size(process.other)} other{arrow}"
    )


def unattributed(job: JobStats) -> int:
    return sum(max(each.other - (each.arrow or 0), 0) for each in job.processes)


def prepare(path: Path, job: JobStats) -> None:
    """A bad path should fail before the run, and a killed run must not leave an older summary."""
    outputs.refuse_other_kind(path, "--summary", _is_summary, "summary")
    if not outputs.is_stream(path):
        write(path, job, complete=False)


def write(path: Path, job: JobStats, complete: bool = True) -> None:
    data = job.as_dict() | {"unattributed": unattributed(job), "complete": complete}
    with outputs.replacing(path) as file:
        file.write(json.dumps(data, indent=2).encode() + b"\n")


def _is_summary(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            data = json.loads(file.read(16 << 20))
        except (ValueError, RecursionError):
            return False
    return isinstance(data, dict) and {"processes", "resident", "unattributed"} <= data.keys()
