"""A journal's events as NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memory.recording.journal_file import Chunk, JournalFile

EVENT = np.dtype(
    [(name, "<u8") for name in ("stamp", "address", "size")]
    + [(name, "<u4") for name in ("stack", "tags", "place", "stream")]
)
Records = NDArray[Any]  # of EVENT

_BATCH = 1 << 14


def batches(file: JournalFile, chunks: Iterable[Chunk]) -> Iterator[Records]:
    """Of some thousands each, however large or small the chunks are."""
    waiting = bytearray()
    for piece in file.events(chunks):
        waiting += piece
        if len(waiting) >= _BATCH * EVENT.itemsize:
            records, waiting = np.frombuffer(waiting, EVENT), bytearray()
            yield from np.array_split(records, len(records) // _BATCH)
    if waiting:
        yield np.frombuffer(waiting, EVENT)
