"""The layout of a journal: its header, and its compressed chunks. See docs/formats.md.

The supervisor uses this while the job runs, so it loads no NumPy.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from memory._errors import FormatError
from memory._native.journal import unpack

MAGIC = b"device-memory j\n"
VERSION = 2
EVENTS, NOTES, SAMPLES, SITES = 1, 2, 3, 4  # the kinds of chunk
EVENT_SIZE = 40  # unpacked
MOST_PER_CHUNK = 1 << 23  # bytes, before compression

HEADER = struct.Struct("<16sIIQQII")
_CHUNK = struct.Struct("<4sIIII")
_MARK = b"dmc2"
_SEARCHED_AT_ONCE = 1 << 16


class Chunk(NamedTuple):
    kind: int
    process: int
    offset: int  # in the file, of what follows the chunk's own header
    size: int  # of that
    length: int  # its events, or its bytes of text

    @property
    def unpacked_size(self) -> int:
        return self.length * (EVENT_SIZE if self.kind == EVENTS else 1)


def header(start: int, ended: bool = False, error: int = 0) -> bytes:
    return HEADER.pack(MAGIC, VERSION, ended, start, 0, 0, error)


def packed_chunk(kind: int, process: int, data: bytes, length: int) -> bytes:
    compressed = zlib.compress(data, 1)
    return _CHUNK.pack(_MARK, kind, process, len(compressed), length) + compressed


class JournalFile:
    """The journal that lies between two offsets of an open file. It reads a little at a time."""

    def __init__(self, descriptor: int, begin: int, end: int) -> None:
        self._descriptor, self._begin = descriptor, begin
        found = os.pread(descriptor, min(HEADER.size, end - begin), begin)
        if len(found) < HEADER.size or not found.startswith(MAGIC):
            raise FormatError("the header of its journal is damaged or cut off")
        fields: tuple[int, ...] = HEADER.unpack(found)[1:]
        self.version, ended, self.start, self._used, _, self.error = fields
        self.ended = ended == 1
        self.size = end - begin
        self.damaged = 0  # parts that have been skipped

    def chunks(self) -> Iterator[Chunk]:
        return self.chunks_from(self._begin + HEADER.size)

    def chunks_from(self, at: int) -> Iterator[Chunk]:
        """From where an earlier one ends."""
        end = self._begin + self.size
        while at + _CHUNK.size <= end:
            found = os.pread(self._descriptor, _CHUNK.size, at).ljust(_CHUNK.size, b"\0")
            mark, kind, process, size, length = _CHUNK.unpack(found)
            start = at + _CHUNK.size
            if mark == _MARK and start + size <= end and length <= MOST_PER_CHUNK:
                yield Chunk(kind, process, start, size, length)
                at = start + size
                continue
            at = self._next_mark(at + 1, end)
            self.damaged += mark != _MARK or at < end  # a kill may cut the last one off

    def _next_mark(self, at: int, end: int) -> int:
        for start in range(at, end, _SEARCHED_AT_ONCE):
            found = os.pread(self._descriptor, _SEARCHED_AT_ONCE + 3, start).find(_MARK)
            if found >= 0:
                return start + found
        return end

    def as_stored(self, chunk: Chunk) -> bytes:
        return os.pread(self._descriptor, _CHUNK.size + chunk.size, chunk.offset - _CHUNK.size)

    def data(self, chunk: Chunk) -> bytes:
        """Text, or packed events. Empty if it is damaged."""
        inflater = zlib.decompressobj()
        try:
            stored = os.pread(self._descriptor, chunk.size, chunk.offset)
            # A packed event is never much larger than a plain one.
            data = inflater.decompress(stored, min(2 * chunk.unpacked_size, MOST_PER_CHUNK) + 1)
        except zlib.error:
            data = b""
        self.damaged += not inflater.eof
        return data if inflater.eof else b""

    def events(self, chunks: Iterable[Chunk]) -> Iterator[bytes | bytearray]:
        """Unpacked, a chunk at a time."""
        return (unpack(self.data(chunk), chunk.length) for chunk in chunks)

    def lines(self, chunks: Iterable[Chunk]) -> Iterator[bytes]:
        for chunk in chunks:
            yield from self.data(chunk).split(b"\n")[:-1]
