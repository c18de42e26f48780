"""Writes the file that a run leaves: a trace for torch's viewer, the journal, a footer.

It makes no object for an event: the standard pickler would hold a dict for each until its end,
which for a million takes over 3 s and 600 MiB. The events of a batch are pickled alike,
byte for byte, and NumPy fills in the fields.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from memory._native.record import Action
from memory.recording import journal_file, trace_file
from memory.recording.event_arrays import EVENT, Records, batches
from memory.recording.final_snapshot import final_snapshot
from memory.recording.journal_file import EVENTS, NOTES, Chunk, JournalFile
from memory.recording.journal_writer import JournalWriter, largest_file
from memory.recording.kept_file import KeptFile
from memory.recording.viewer_memo import KEYS, WORD, Memo

_COPIED_AT_ONCE = 1 << 19
_LARGEST_EVENT = 200  # bytes in the viewer's part, where a free is two
_ACTION_WORDS = np.array([0, *(WORD[name] for name in trace_file.WORDS.values())], np.uint8)
# Constant bytes, or a type and the value for each row.
_Field = bytes | tuple[str, NDArray[Any]]


def finish(file: KeptFile, journal: JournalWriter, most_events: int) -> int:
    """As `write`, in the journal's place, and with no more events than the disk can spare."""
    left_out = 0

    def write_to(target: BinaryIO) -> None:
        nonlocal left_out
        left_out = write(target, journal.descriptor, journal.size, most_events)

    if not file.is_stream:
        room = min(journal.free_space() // 4, largest_file()) - journal.size
        most_events = min(most_events, max(room, 0) // _LARGEST_EVENT)
    file.replace_for_good(write_to)
    return left_out


def write(file: BinaryIO, journal: int, size: int, most_events: int) -> int:
    """The trace is of the first process that has events. Gives the number that are too old for it.

    `file` may be a pipe.
    """
    source = JournalFile(journal, 0, size)
    chunks = list(source.chunks())
    first = min((chunk.process for chunk in chunks if chunk.kind == EVENTS), default=0)
    events, notes = ([c for c in chunks if c[:2] == (kind, first)] for kind in (EVENTS, NOTES))
    snapshot = final_snapshot(source, events, notes)
    events, skipped, older = _newest(source, events, most_events)
    snapshot[trace_file.KEY]["dropped"] += older
    offset = 0
    for data in _trace(source, snapshot, events, notes, skipped):
        file.write(data)
        offset += len(data)
    for at in range(0, size, _COPIED_AT_ONCE):
        file.write(os.pread(journal, min(_COPIED_AT_ONCE, size - at), at))
    file.write(trace_file.FOOTER.pack(offset, journal_file.MAGIC))
    return int(snapshot[trace_file.KEY]["dropped"])


def _for_the_viewer(records: Records) -> NDArray[np.bool_]:
    actions = records["stamp"].astype(np.uint8)
    return (actions >= Action.ALLOC) & (actions <= Action.REFUSAL)


def _newest(source: JournalFile, chunks: list[Chunk], most: int) -> tuple[list[Chunk], int, int]:
    """The chunks with the newest events, the older events in them, and the older events in all."""
    first, count = len(chunks), 0
    while first and count < most:
        first -= 1
        count += sum(int(_for_the_viewer(each).sum()) for each in batches(source, [chunks[first]]))
    skipped = max(count - most, 0)
    return chunks[first:], skipped, skipped + sum(chunk.length for chunk in chunks[:first])


def _trace(
    source: JournalFile, head: dict[str, Any], events: list[Chunk], notes: list[Chunk], skipped: int
) -> Iterator[bytes | memoryview]:
    memo = Memo()
    # MARK takes the place of STOP, so the last frame keeps its length and the dict stays open.
    yield pickle.dumps(head, protocol=4)[:-1] + pickle.MARK
    # The viewer has no POP, so the shared objects are the value of a key that is set again below.
    yield memo.text("device_traces") + pickle.EMPTY_LIST
    yield from memo.fill(source.lines(notes))
    yield memo.text("device_traces") + pickle.EMPTY_LIST
    for place in head[trace_file.KEY]["places"]:
        yield pickle.EMPTY_LIST
        ids = [number for number, name in memo.places.items() if name == place]
        for records in _events_on(source, events if ids else [], skipped, ids):
            yield _pickled(records, memo, source.start)
        yield pickle.APPEND
    yield pickle.SETITEMS + pickle.STOP


def _events_on(
    source: JournalFile, chunks: list[Chunk], skipped: int, ids: list[int]
) -> Iterator[Records]:
    """A block that is freed at once gives two events, as in torch."""
    for records in batches(source, chunks):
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
            yield words.reshape(-1).view(EVENT)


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
