"""Rewrites a journal so that it keeps within a size: the old events are folded, the job's samples
thinned, small chunks joined, and the least of the processes that have long ended left out."""

from __future__ import annotations

import heapq
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from typing import BinaryIO

from memory._native.journal import Fold
from memory.recording.journal_file import EVENTS, NOTES, SAMPLES, Chunk, JournalFile, packed_chunk

_JOINED = 1 << 18  # bytes of small chunks that make one
_LARGE = 1 << 12  # a stored chunk of this size is copied as it is
_MOST_ENDED, _MOST_SAMPLES = 500, 5000
_TIME, _USED = (re.compile(rb'"%s": ?(\d+)' % key) for key in (b"time", b"used"))


class Cancelled(Exception):
    pass


class Rewrite:
    """`weight` bounds the unpacked bytes that are left, and `size` the stored ones, roughly."""

    def __init__(
        self,
        source: JournalFile,
        target: BinaryIO,
        weight: int,
        size: int,
        is_cancelled: Callable[[], bool],
    ) -> None:
        self._source, self._target, self._is_cancelled = source, target, is_cancelled
        self._chunks = list(source.chunks())
        stored = max(sum(chunk.size for chunk in self._chunks), 1)
        self._budget = min(weight, size * sum(c.unpacked_size for c in self._chunks) // stored)
        self._waiting: list[bytes] = []
        self._waiting_size = self._waiting_length = 0
        self.weight = self.count = 0  # of the chunks that it has written

    def run(self, ended: Collection[int], now: int) -> None:
        """`ended` are the processes that will add nothing, and `now` is the journal's time."""
        first_recent = self._first_recent()
        old: dict[int, list[Chunk]] = defaultdict(list)
        rest: dict[tuple[int, int], list[Chunk]] = defaultdict(list)
        for position, chunk in enumerate(self._chunks):
            if chunk.kind == EVENTS and position < first_recent:
                old[chunk.process].append(chunk)
            else:
                rest[chunk.kind, chunk.process].append(chunk)
        past = [each for each in old if each and each in ended and (EVENTS, each) not in rest]
        left_out = self._least(past, old, rest, now)
        total = sum(chunk.length for each in old.keys() - left_out for chunk in old[each])
        for process in sorted(old.keys() - left_out):
            share = sum(chunk.length for chunk in old[process]) / max(total, 1)
            self._fold(process, old[process], now, int(share * self._budget / 4 / 40))
        samples = rest.pop((SAMPLES, 0), [])
        for (_, process), chunks in rest.items():
            if process not in left_out:
                self._copy(chunks)
        self._thin(samples, now, len(left_out))

    def _first_recent(self) -> int:
        weight = 0
        for position in reversed(range(len(self._chunks))):
            if self._chunks[position].kind != SAMPLES:
                weight += self._chunks[position].unpacked_size
            if weight > self._budget * 2 // 3:
                return position + 1
        return 0

    def _least(
        self,
        past: list[int],
        old: dict[int, list[Chunk]],
        rest: dict[tuple[int, int], list[Chunk]],
        now: int,
    ) -> set[int]:
        """Those with the lowest peaks, as far as their notes would not fit."""
        notes = sum(chunk.length for each in past for chunk in rest.get((NOTES, each), ()))
        most = max(min(_MOST_ENDED, len(past) * self._budget // 8 // max(notes, 1)), 4)
        if len(past) <= most:
            return set()

        def peak(process: int) -> int:
            fold = Fold(now, 0)
            fold.begin_pass()
            for chunk in old[process]:
                fold.feed(self._data(chunk))
            return fold.peak

        return set(heapq.nsmallest(len(past) - most, past, key=peak))

    def _fold(self, process: int, chunks: list[Chunk], now: int, most: int) -> None:
        fold = Fold(now, max(most, 100))
        while fold.begin_pass():
            for chunk in chunks:
                self._add(EVENTS, process, *fold.feed(self._data(chunk)))
        self._flush(EVENTS, process)
        if any(fold.removed.values()):
            line = json.dumps({"note": "folded", "events": list(fold.removed.items())}) + "\n"
            self._write(NOTES, process, line.encode(), len(line))

    def _copy(self, chunks: list[Chunk]) -> None:
        kind, process = chunks[0][:2]
        for chunk in chunks:
            if chunk.size < _LARGE:
                self._add(kind, process, self._data(chunk), chunk.length)
                continue
            self._flush(kind, process)
            self._target.write(self._source.as_stored(chunk))
            self.weight, self.count = self.weight + chunk.unpacked_size, self.count + 1
        self._flush(kind, process)

    def _thin(self, chunks: list[Chunk], now: int, left_out: int) -> None:
        """The newest samples stay, and of the older ones the highest in each stretch of time."""
        newest: deque[bytes] = deque()
        highest: dict[int, tuple[int, bytes]] = {}
        peak, most = b"", 0
        for line in self._lines(chunks):
            if line.startswith(b'{"note": "peak"'):
                peak = line
            elif line.startswith(b'{"note": "left_out"'):
                left_out += json.loads(line)["processes"]
            elif line.startswith(b'{"note": "job"'):
                most = min(most or _MOST_SAMPLES, max(self._budget // 16 // len(line), 8))
                newest.append(line)
            while len(newest) > most:
                line = newest.popleft()
                stretch, used = _number(_TIME, line) * most // (now + 1), _number(_USED, line)
                highest[stretch] = max(highest.get(stretch, (0, b"")), (used, line))
        count = json.dumps({"note": "left_out", "processes": left_out}).encode()
        for line in (*(line for _, line in highest.values()), *newest, peak, count):
            self._add(SAMPLES, 0, line + b"\n" if line else b"", len(line) + 1)
        self._flush(SAMPLES, 0)

    def _data(self, chunk: Chunk) -> bytes:
        if self._is_cancelled():
            raise Cancelled
        return self._source.data(chunk)

    def _lines(self, chunks: list[Chunk]) -> Iterable[bytes]:
        return (line for chunk in chunks for line in self._data(chunk).splitlines())

    def _add(self, kind: int, process: int, data: bytes, length: int) -> None:
        if data:
            self._waiting.append(data)
            self._waiting_size += len(data)
            self._waiting_length += length
        if self._waiting_size >= _JOINED:
            self._flush(kind, process)

    def _flush(self, kind: int, process: int) -> None:
        if self._waiting:
            self._write(kind, process, b"".join(self._waiting), self._waiting_length)
        self._waiting, self._waiting_size, self._waiting_length = [], 0, 0

    def _write(self, kind: int, process: int, data: bytes, length: int) -> None:
        self._target.write(packed_chunk(kind, process, data, length))
        self.weight += Chunk(kind, process, 0, 0, length).unpacked_size
        self.count += 1


def _number(pattern: re.Pattern[bytes], line: bytes) -> int:
    found = pattern.search(line)
    return int(found[1]) if found else 0
