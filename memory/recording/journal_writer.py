"""Appends to a journal, and keeps it within its caps by rewriting it on another thread."""

from __future__ import annotations

import errno
import os
import resource
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import BinaryIO

from memory._native.signals import Ignoring
from memory.recording import journal_file
from memory.recording.folding import Cancelled, Rewrite
from memory.recording.journal_file import Chunk, JournalFile
from memory.recording.kept_file import KeptFile

MOST_BYTES = 400 * 10**6
MOST_EVENTS = 12 * 10**6  # past which the older ones are folded, so that `report` stays quick
_MOST_CHUNKS = 40_000
_SHARE_OF_DISK = 8  # it takes one part in so many of the free space
_LEAST_ROOM = 1 << 15


class JournalWriter:
    """One thread at a time may call it. What it raises is an OSError, and ends the journal."""

    def __init__(self, file: KeptFile, start: int) -> None:
        self._file, self.start = file, start
        self._lock = threading.RLock()  # guards the file's end against the rewriting thread
        self._temporary: BinaryIO | None = None  # in place of a stream
        self._weight = self._count = 0
        self._next_weight, self._next_count = MOST_EVENTS * journal_file.EVENT_SIZE, _MOST_CHUNKS
        self._rewritten_size, self._room, self._room_read_at = 0, 0, 0.0
        self._rewriting: threading.Thread | None = None
        self._is_ending = False
        self._replace(lambda target: target.write(journal_file.header(start)))
        if self.room() < _LEAST_ROOM:
            raise self._no_room()

    @property
    def descriptor(self) -> int:
        return self._file.descriptor if self._temporary is None else self._temporary.fileno()

    def reader(self) -> JournalFile:
        return JournalFile(self.descriptor, 0, self.size)

    def free_space(self) -> int:
        with self._lock:
            disk = os.fstatvfs(self.descriptor)
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else 1 << 62

    def room(self) -> int:
        """The size that it may have. A rewrite takes up to half of that again, for a moment."""
        return min(MOST_BYTES, (self.free_space() + self.size) // _SHARE_OF_DISK, largest_file())

    def _no_room(self) -> OSError:
        with_limit = min(MOST_BYTES, largest_file()) == self.room()
        number = errno.EFBIG if with_limit else errno.ENOSPC
        return OSError(number, os.strerror(number))

    def append(self, parts: Iterable[tuple[int, int, bytes, int]], ended: Collection[int]) -> None:
        """Each part is a chunk's kind, process, data and length. `ended` will add no more."""
        chunks, weight = [], 0
        for kind, process, data, length in parts:
            chunks.append(journal_file.packed_chunk(kind, process, data, length))
            weight += Chunk(kind, process, 0, 0, length).unpacked_size
        stored = b"".join(chunks)
        self._make_room(len(stored), ended)
        with self._lock:
            if self._temporary is None and self._file.has_been_changed():
                raise OSError(errno.ESTALE, "its file has been changed by another")
            self._write_at(stored, self.size)
            self.size += len(stored)
            self._weight += weight
            self._count += len(chunks)

    def _write_at(self, data: bytes, offset: int) -> None:
        try:
            while data:
                done = os.pwrite(self.descriptor, data, offset)
                data, offset = data[done:], offset + done
        finally:
            if self._temporary is None:
                self._file.note_size(max(offset, self.size))

    def _make_room(self, more: int, ended: Collection[int]) -> None:
        is_missing = False
        if (now := time.monotonic()) > self._room_read_at + 0.5:
            self._room, self._room_read_at = self.room(), now
            is_missing = self._temporary is None and self._file.is_missing()
        is_large = self.size > max(self._room // 2, self._rewritten_size * 5 // 4)
        is_heavy = self._weight > self._next_weight or self._count > self._next_count
        if is_large or is_heavy or is_missing:
            self._begin_rewrite(ended)
        for _ in range(2):  # the one under way may have begun long ago
            if self.size + more > self._room:
                self._begin_rewrite(ended).join()
        if self.size + more > self._room:
            raise self._no_room()

    def _begin_rewrite(self, ended: Collection[int]) -> threading.Thread:
        if self._rewriting is None or not self._rewriting.is_alive():
            self._rewriting = threading.Thread(target=self._rewrite, args=[set(ended)], daemon=True)
            self._rewriting.start()
        return self._rewriting

    def _rewrite(self, ended: set[int]) -> None:
        """A failure leaves the old file, which then grows until it has no room."""
        is_locked = False

        def write(target: BinaryIO) -> None:
            nonlocal is_locked
            with self._lock:
                source, weight, count = self.reader(), self._weight, self._count
            target.write(journal_file.header(self.start))
            most = MOST_EVENTS * journal_file.EVENT_SIZE * 3 // 5
            rewrite = Rewrite(source, target, most, self._room // 3, lambda: self._is_ending)
            rewrite.run(ended, time.time_ns() - self.start)
            copied = self._copy_from(source.size, target)
            if not is_locked:
                is_locked = self._lock.acquire()
            self._copy_from(copied, target)
            self._weight += rewrite.weight - weight
            self._count += rewrite.count - count

        try:
            with Ignoring(OSError, MemoryError, Cancelled):
                self._replace(write)
        finally:
            self._rewritten_size = self.size
            self._next_weight = max(MOST_EVENTS * journal_file.EVENT_SIZE, self._weight * 3 // 2)
            self._next_count = self._count + _MOST_CHUNKS
            if is_locked:
                self._lock.release()

    def _copy_from(self, at: int, target: BinaryIO) -> int:
        end = self.size
        for start in range(at, end, 1 << 20):
            target.write(os.pread(self.descriptor, min(1 << 20, end - start), start))
        return end

    def _replace(self, write: Callable[[BinaryIO], object]) -> None:
        if self._file.is_stream:
            target = tempfile.TemporaryFile()  # noqa: SIM115
            write(target)
            target.flush()
            self._temporary = target
        else:
            self._file.replace(write)
        self.size: int = os.fstat(self.descriptor).st_size

    def end(self, is_complete: bool, error: int) -> None:
        self._is_ending = True
        if self._rewriting is not None:
            self._rewriting.join()
        if self._temporary is not None or not self._file.has_been_changed():
            self._write_at(journal_file.header(self.start, is_complete, error), 0)


def largest_file() -> int:
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return 1 << 62 if most == resource.RLIM_INFINITY else most
