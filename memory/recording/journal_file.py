"""The layout of a journal: its header, its chunks and their events. See docs/formats.md."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memory._errors import FormatError
from memory.recording import trace_file

VERSION = 1
PAGE = 4096
EVENTS, NOTES = 1, 2  # the kinds of chunk
EVENT = np.dtype(
    [(name, "<u8") for name in ("stamp", "address", "size")]
    + [(name, "<u4") for name in ("stack", "tags", "place", "stream")]
)
Records = NDArray[Any]  # of EVENT

_HEADER = struct.Struct("<16sIIQQII")
_CHUNK = struct.Struct("<8sIII20x")
_PIECE = 1 << 14  # events in one read


class Chunk(NamedTuple):
    kind: int
    process: int
    offset: int  # in the file, of what follows the chunk's own header
    size: int  # of that


class JournalFile:
    """The journal that lies between two offsets of an open file. It reads a little at a time."""

    def __init__(self, descriptor: int, begin: int, end: int) -> None:
        self._descriptor, self._begin = descriptor, begin
        header = os.pread(descriptor, min(_HEADER.size, end - begin), begin)
        if len(header) < _HEADER.size or not header.startswith(trace_file.JOURNAL_MAGIC):
            raise FormatError("the header of its journal is damaged or cut off")
        _, version, ended, start, used, _, error = _HEADER.unpack(header)
        if version != VERSION:
            raise trace_file.other_version(version, VERSION)
        self.ended: bool = ended == 1
        self.start: int = start
        self.error: int = error
        self.size: int = min(end - begin, used) if used >= PAGE else end - begin
        self.damaged_pages = 0  # that `chunks` has skipped

    def chunks(self) -> Iterator[Chunk]:
        at, end = self._begin + PAGE, self._begin + self.size
        while at + _CHUNK.size <= end:
            header = os.pread(self._descriptor, _CHUNK.size, at).ljust(_CHUNK.size, b"\0")
            magic, size, kind, process = _CHUNK.unpack(header)
            if magic == b"dmchunk\0" and size and size % PAGE == 0:
                yield Chunk(kind, process, at + _CHUNK.size, min(size, end - at) - _CHUNK.size)
                at += size
            else:
                self.damaged_pages += any(magic)  # zeros are a chunk that was never begun
                at += PAGE

    def events(self, chunks: Iterable[Chunk]) -> Iterator[Records]:
        """In batches of some thousands, however large or small the chunks are."""
        batch, count = [], 0
        for chunk in chunks:
            for piece in self._pieces(chunk):
                batch.append(piece)
                if (count := count + len(piece)) >= _PIECE * EVENT.itemsize:
                    yield np.frombuffer(b"".join(batch), EVENT)
                    batch, count = [], 0
        if count:
            yield np.frombuffer(b"".join(batch), EVENT)

    def _pieces(self, chunk: Chunk) -> Iterator[bytes]:
        step = _PIECE * EVENT.itemsize
        for at in range(0, chunk.size, step):
            data = os.pread(self._descriptor, min(step, chunk.size - at), chunk.offset + at)
            stamps = np.frombuffer(data, EVENT, len(data) // EVENT.itemsize)["stamp"]
            count = len(stamps) if stamps.all() else int(stamps.argmin())
            yield data[: count * EVENT.itemsize]
            if count < _PIECE:
                return

    def lines(self, chunks: Iterable[Chunk]) -> Iterator[bytes]:
        """The notes that are whole."""
        for chunk in chunks:
            data = os.pread(self._descriptor, chunk.size, chunk.offset)
            yield from data.partition(b"\0")[0].split(b"\n")[:-1]
