"""Writes the file that a normal end leaves: a trace for torch's viewer, the journal, a footer.

It runs as the user's program exits, so it makes no object for an event. The events of a batch are
pickled alike, byte for byte, and NumPy fills in the fields.
"""

from __future__ import annotations

import os
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from memory._native.record import Action
from memory.recording import journal_file, trace_file
from memory.recording.journal_file import Chunk, JournalFile, Records
from memory.recording.viewer_memo import KEYS, WORD, Memo

_COPIED_AT_ONCE = 1 << 19
_ACTION_WORDS = np.array([0, *(WORD[name] for name in trace_file.WORDS.values())], np.uint8)
# Constant bytes, or a type and the value for each row.
_Field = bytes | tuple[str, NDArray[Any]]


def write(file: BinaryIO, journal: int, snapshot: dict[str, Any], most_events: int) -> int:
    """Gives the number of process 0's events that are too old for the trace.

    `snapshot` has process 0's final segments and no events. `file` may be a pipe.
    """
    source = JournalFile(journal, 0, os.fstat(journal).st_size)
    chunks, skipped, dropped = _newest(source, most_events)
    offset = 0
    for data in _trace(source, snapshot, chunks, skipped, dropped):
        file.write(data)
        offset += len(data)
    for at in range(0, source.size, _COPIED_AT_ONCE):
        file.write(os.pread(journal, min(_COPIED_AT_ONCE, source.size - at), at))
    file.write(trace_file.FOOTER.pack(offset, trace_file.JOURNAL_MAGIC))
    return dropped


def _own_chunks(source: JournalFile, kind: int) -> Iterator[Chunk]:
    return (chunk for chunk in source.chunks() if (chunk.process, chunk.kind) == (0, kind))


def _for_the_viewer(records: Records) -> NDArray[np.bool_]:
    actions = records["stamp"].astype(np.uint8)
    return (actions >= Action.ALLOC) & (actions <= Action.REFUSAL)


def _newest(source: JournalFile, most_events: int) -> tuple[list[Chunk], int, int]:
    """The chunks with the newest events, the older events in them, and the older events in all."""
    kept: deque[tuple[Chunk, int]] = deque()
    count = before = 0
    for chunk in _own_chunks(source, journal_file.EVENTS):
        own = sum(int(np.count_nonzero(_for_the_viewer(r))) for r in source.events([chunk]))
        kept.append((chunk, own))
        count += own
        while kept and count - kept[0][1] >= most_events:
            gone = kept.popleft()[1]
            count, before = count - gone, before + gone
    skipped = max(count - most_events, 0)
    return [chunk for chunk, _ in kept], skipped, before + skipped


def _trace(
    source: JournalFile, snapshot: dict[str, Any], chunks: list[Chunk], skipped: int, dropped: int
) -> Iterator[bytes | memoryview]:
    ours, memo = snapshot[trace_file.KEY], Memo()
    head = snapshot | {trace_file.KEY: ours | {"dropped": dropped}}
    # MARK takes the place of STOP, so the last frame keeps its length and the dict stays open.
    yield pickle.dumps(head, protocol=4)[:-1] + pickle.MARK
    # The viewer has no POP, so the shared objects are the value of a key that is set again below.
    yield memo.text("device_traces") + pickle.EMPTY_LIST
    yield from memo.fill(source.lines(_own_chunks(source, journal_file.NOTES)))
    places = list(dict.fromkeys([*ours["places"], *memo.places.values()]))
    yield memo.text("device_traces") + pickle.EMPTY_LIST
    for place in places:
        yield pickle.EMPTY_LIST
        ids = [number for number, name in memo.places.items() if name == place]
        for records in _events_on(source, chunks if ids else [], skipped, ids):
            yield _pickled(records, memo, source.start)
        yield pickle.APPEND
    if len(places) > len(ours["places"]):  # some were closed before the snapshot
        yield memo.text(trace_file.KEY) + memo.plain(head[trace_file.KEY] | {"places": places})
    yield pickle.SETITEMS + pickle.STOP


def _events_on(
    source: JournalFile, chunks: list[Chunk], skipped: int, ids: list[int]
) -> Iterator[Records]:
    """A block that is freed at once gives two events, as in torch."""
    for records in source.events(chunks):
        rows = np.flatnonzero(_for_the_viewer(records))
        rows, skipped = rows[skipped:], max(skipped - len(rows), 0)
        rows = rows[np.isin(records["place"][rows], ids, kind="sort")]
        if len(rows):
            counts = 1 + (records["stamp"][rows].astype(np.uint8) == Action.FREE)
            words = records.view("<u8").reshape(len(records), -1)
            words = words.take(rows.repeat(counts), axis=0)
            firsts = np.cumsum(counts)[counts == 2] - 2
            words[firsts, 0] += np.uint64(Action.FREE_REQUESTED - Action.FREE)
            words[firsts + 1, 0] += np.uint64(Action.FREE_COMPLETED - Action.FREE)
            yield words.reshape(-1).view(journal_file.EVENT)


def _pickled(records: Records, memo: Memo, start: int) -> memoryview:
    """A dict for each record, appended to the list below it."""
    actions = records["stamp"].astype(np.uint8)
    times = ((records["stamp"] >> np.uint64(8)) + np.uint64(start)) // np.uint64(1000)
    address_keys = np.where(actions == Action.REFUSAL, WORD["device_free"], WORD["addr"])
    shared = memo.look_up(records["stack"], records["tags"])
    fields: list[_Field] = [pickle.EMPTY_DICT + pickle.MARK]
    fields += [_key("action") + pickle.BINGET, ("u1", _ACTION_WORDS[actions])]
    fields += [pickle.BINGET, ("u1", address_keys), *_whole(records["address"])]
    for key, values in (("size", records["size"]), ("stream", records["stream"])):
        fields += [_key(key), *_whole(values)]
    fields += [_key("time_us"), *_whole(times)]
    for key in KEYS:
        if (known := shared[key] != 0).any():
            # Where an event has no such key, `frames` is set once more in its place.
            keys = np.where(known, WORD[key], WORD["frames"])
            values = np.where(known, shared[key], shared["frames"])
            fields += [pickle.BINGET, ("u1", keys), pickle.LONG_BINGET, ("<u4", values)]
    return _rows([*fields, pickle.SETITEMS + pickle.APPEND], len(records))


def _key(word: str) -> bytes:
    return pickle.BINGET + bytes([WORD[word]])


def _whole(values: NDArray[Any]) -> list[_Field]:
    most = int(values.max())
    if most < 1 << 8:
        return [pickle.BININT1, ("u1", values)]
    if most < 1 << 31:
        return [pickle.BININT, ("<u4", values)]
    sign = b"\0" * (most >> 63)
    return [pickle.LONG1 + bytes([8 + len(sign)]), ("<u8", values), sign]


def _rows(fields: list[_Field], count: int) -> memoryview:
    template, columns = bytearray(), []
    for field in fields:
        if not isinstance(field, bytes):
            columns.append((len(template), *field))
            field = bytes(np.dtype(field[0]).itemsize)
        template += field
    data = template * count
    for offset, kind, values in columns:
        np.ndarray(count, kind, data, offset, (len(template),))[:] = values
    return memoryview(data)
