"""Trace files: writing a snapshot, and telling what a file is. Importing this loads no NumPy."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import reprlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memory._errors import FormatError
from memory._forks import no_fork
from memory._native.record import Action
from memory._native.signals import Ignoring
from memory.recording.journal_file import MAGIC as JOURNAL_MAGIC
from memory.recording.outputs import replacing

KEY = "device_memory"  # where a snapshot holds what torch's format has no room for
VERSION = 1
MOST_BYTES = 1 << 30
GZIP_MAGIC = b"\x1f\x8b"
FOOTER = struct.Struct("<Q16s")  # the journal's offset, and its magic
# torch's word for each event. Up to its release 2.0 a free was one event, as Action.FREE is.
WORDS = {each: each.name.lower() for each in Action if each < Action.REFUSAL} | {
    Action.REFUSAL: "oom"
}

_HEAD = 1 << 14
_TOP_KEYS = ("segments", "device_traces", KEY)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """The collector would walk millions of new dicts again and again, and find nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def write(snapshot: dict[str, Any], path: Path) -> None:
    with replacing(path) as file:
        pickle.dump(snapshot, file, protocol=4)  # older viewers cannot read protocol 5


def place_order(name: str) -> tuple[str, int, str]:
    return name.partition(":")[0], len(name), name


def other_version(found: Any, readable: int) -> FormatError:
    return FormatError(
        f"it has format {shown(found)}, and this release reads format {readable}; "
        "upgrade device-memory"
    )


def shown(value: Any) -> str:
    """A value from a file, short enough for a message."""
    if isinstance(value, int) and abs(value) >> 128:
        return "(a huge number)"
    if isinstance(value, dict | list | set | tuple) and value:
        return f"a {type(value).__name__}"
    return reprlib.repr(value)


def find_journal(descriptor: int) -> tuple[int, int] | None:
    """Where a regular file's journal begins and ends, if it has one."""
    size = os.fstat(descriptor).st_size
    if os.pread(descriptor, len(JOURNAL_MAGIC), 0) == JOURNAL_MAGIC:
        return 0, size
    end = max(size - FOOTER.size, 0)
    offset, magic = FOOTER.unpack(os.pread(descriptor, FOOTER.size, end).ljust(FOOTER.size))
    if magic == JOURNAL_MAGIC and offset < end and os.pread(descriptor, 16, offset) == magic:
        return offset, end
    return None


def is_trace(path: Path) -> bool:
    """Whether a regular file is a journal or a snapshot, going by its first and last bytes."""
    with no_fork():
        import zlib

    with path.open("rb") as file:
        if find_journal(file.fileno()):
            return True
        head = file.read(_HEAD)
    if head.startswith(GZIP_MAGIC):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD)
        except zlib.error:
            return False
    return head.startswith(JOURNAL_MAGIC) or _begins_a_snapshot(head)


def _begins_a_snapshot(head: bytes) -> bool:
    with no_fork():
        import pickletools

    words = []
    with Ignoring(ValueError, MemoryError, OverflowError):  # the head ends somewhere
        for opcode, value, _ in pickletools.genops(head if head[:1] == b"\x80" else b""):
            if "GLOBAL" in opcode.name:
                return False
            if isinstance(value, str):
                words.append(value)
    if not words or words[0] not in (*_TOP_KEYS, "device", "address"):
        return False
    has_segment = "address" in words and ("total_size" in words or "segment_type" in words)
    return has_segment or "device_traces" in words or KEY in words
