"""Sentences that the terminal's report and the page both use."""

from __future__ import annotations

from collections.abc import Iterator

from memory.interface.sizes import format_size
from memory.recording.owners import NO_TAG
from memory.report.analyse.summary import Row

KINDS = {
    "blocks": "tensors and arrays",
    "python": "Python objects",
    "native": "native memory",
    "copy_on_write": "copied pages",
}
COPIED = (
    "Copied pages: a fork copies each page of its parent's Python objects that it reads. Hold the "
    "data in a memory.SharedList, an array or a tensor. The fork's garbage collector copies pages "
    "too, unless you call gc.freeze() before the fork."
)
REMEDIES = {
    "shared_list": "Hold the dataset in a memory.SharedList, and call gc.freeze() before the fork",
    "fewer_workers": "Use half as many loader workers",
    "smaller_batch": "Halve the batch",
    "checkpointing": "Checkpoint the activations of each numbered layer",
    "spill": "Put what lives long on files, with `device-memory run --spill DIR`",
}
_CAUSES = {
    "limit": "the limit of the place",
    "tag_limit": "the limit of its tag",
    "job_limit": "the job's limit",
    "fragmentation": "fragmentation",
    "device": "the device or the system, which had no more",
}


def heading(summary: Row) -> str:
    if summary["pid"] is None:
        return str(summary["place"])
    return f"{summary['place']} in {summary['process']} (pid {summary['pid']})"


def cause(failure: Row) -> str:
    """Empty if the file does not say."""
    if failure["cause"] is None:
        return ""
    has_limit = failure["limit"] and failure["cause"].endswith("limit")
    limit = f", {format_size(failure['limit'])}" if has_limit else ""
    return f"Cause: {_CAUSES[failure['cause']]}{limit}."


def refusal(failure: Row) -> str:
    tag = "" if failure["tag"] == NO_TAG else f" under the tag {failure['tag']}"
    asked = f"asking for {format_size(failure['bytes'])}{tag} at {failure['line']}."
    return f"{asked} {cause(failure)}".rstrip()


def death(killed: Row) -> str:
    how = "the OOM killer" if killed["by_oom_killer"] else killed["signal"]
    return (
        f"{killed['name']} (pid {killed['pid']}) was ended by {how}, {duration(killed['time'])} in."
    )


def container(parts: dict[str, int]) -> Iterator[str]:
    """Nothing, if only the job's processes count."""
    if sizes := [f"{format_size(nbytes)} {key}" for key, nbytes in parts.items() if nbytes]:
        yield f"Also in the container: {', '.join(sizes).replace('_', ' ')}."


def estimate(row: Row, nbytes: float) -> str:
    return ("about " if row["estimated"] else "") + format_size(round(nbytes))


def duration(nanoseconds: float) -> str:
    if nanoseconds < 120e9:
        return f"{nanoseconds / 1e9:.2f} s"
    hours, seconds = divmod(round(nanoseconds / 1e9), 3600)
    return f"{hours}h " * bool(hours) + f"{seconds // 60}m {seconds % 60:02}s"
