"""The layout of a journal of version 1, whose chunks are whole pages, and not compressed."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator

import numpy as np

from memory.recording.event_arrays import EVENT
from memory.recording.journal_file import EVENTS, Chunk, JournalFile

_PAGE = 4096
_CHUNK = struct.Struct("<8sIII20x")
_PIECE = 1 << 14  # events in one read


class Journal1(JournalFile):
    def chunks(self) -> Iterator[Chunk]:
        """A chunk's `length` is the most that it has room for."""
        size = min(self.size, self._used) if self._used >= _PAGE else self.size
        at, end = self._begin + _PAGE, self._begin + size
        while at + _CHUNK.size <= end:
            header = os.pread(self._descriptor, _CHUNK.size, at).ljust(_CHUNK.size, b"\0")
            magic, size, kind, process = _CHUNK.unpack(header)
            if magic == b"dmchunk\0" and size and size % _PAGE == 0:
                room = min(size, end - at) - _CHUNK.size
                length = room // EVENT.itemsize if kind == EVENTS else room
                yield Chunk(kind, process, at + _CHUNK.size, room, length)
                at += size
            else:
                self.damaged += any(magic)  # zeros are a chunk that was never begun
                at += _PAGE

    def data(self, chunk: Chunk) -> bytes:
        return os.pread(self._descriptor, chunk.size, chunk.offset).partition(b"\0")[0]

    def events(self, chunks: Iterable[Chunk]) -> Iterator[bytes]:
        for chunk in chunks:
            yield from self._pieces(chunk)

    def _pieces(self, chunk: Chunk) -> Iterator[bytes]:
        step = _PIECE * EVENT.itemsize
        for at in range(0, chunk.size, step):
            data = os.pread(self._descriptor, min(step, chunk.size - at), chunk.offset + at)
            stamps = np.frombuffer(data, EVENT, len(data) // EVENT.itemsize)["stamp"]
            count = len(stamps) if stamps.all() else int(stamps.argmin())
            yield data[: count * EVENT.itemsize]
            if count < _PIECE:
                return
