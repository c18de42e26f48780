"""Reads a journal into histories, one process at a time."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memory._errors import FormatError
from memory._native.record import Action
from memory.interface.sizes import format_size
from memory.recording import journal_file, trace_file
from memory.recording.event_arrays import Records, batches
from memory.recording.journal_file import Chunk, JournalFile
from memory.recording.origins import OriginTable
from memory.recording.owners import counted
from memory.report.read import roles
from memory.report.read.history import CAUSES, History, Indices, Longs, Mapped, Trace
from memory.report.read.journal_1 import Journal1
from memory.report.read.journal_notes import NoteReader, Notes
from memory.report.read.matching import Events, blocks_at, history_of
from memory.report.read.segment_events import add_segments

NO_PLACE = "(unknown place)"
_MOST_STEPS = 30_000_000
_COLUMNS = {
    "actions": np.uint8,
    "addresses": np.uint64,
    "sizes": np.int64,
    "streams": np.int32,
    "origin_of": np.int32,
    "times": np.int64,
    "places": np.int32,
}
_Columns = dict[str, NDArray[Any]]
_Cause = tuple[int, str, int | None]  # a time, the cause and the limit


def read(descriptor: int, begin: int, end: int, most_bytes: int) -> Trace:
    file = JournalFile(descriptor, begin, end)
    if file.version == 1:
        file = Journal1(descriptor, begin, end)
    elif file.version != journal_file.VERSION:
        raise trace_file.other_version(file.version, journal_file.VERSION)
    chunks: dict[tuple[int, int], list[Chunk]] = defaultdict(list)
    unpacked = 0
    for chunk in file.chunks():
        chunks[chunk.process, chunk.kind].append(chunk)
        if (unpacked := unpacked + chunk.unpacked_size) > most_bytes:
            limit = format_size(most_bytes)
            raise FormatError(f"unpacked, it is over the limit of {limit}; raise --max-size")
    table = OriginTable()
    reader, phases = NoteReader(table), roles.Phases()
    trace = Trace([], file.start, cut_short=not file.ended, error=file.error)
    for number in sorted({process for process, _ in chunks}):
        notes = reader.read(file.lines(chunks[number, journal_file.NOTES]))
        process = _Process(notes, table)
        process.load(file, chunks[number, journal_file.EVENTS])
        if process.last_time is not None:
            trace.last_event = max(trace.last_event or 0, process.last_time)
        histories = process.histories()
        for history in histories:
            history.process, history.pid, history.name = number, notes.pid, notes.name
        roles.assign(histories, phases)
        trace.histories += histories
        if notes.lost:
            trace.warnings.append(
                f"{notes.lost:,} events of {notes.name} (pid {notes.pid}) were lost, since the "
                "supervisor could not keep up. Its figures may be wrong from then on."
            )
    reader.read(file.lines(chunks[0, journal_file.SITES]))
    reader.read(file.lines(chunks[0, journal_file.SAMPLES]))
    trace.status, trace.deaths = reader.status, sorted(reader.deaths.values())
    trace.peak, trace.ending, trace.left_out = reader.peak, reader.ending, reader.left_out
    trace.job = sorted(reader.job, key=lambda sample: sample.time)
    for count, what in ((file.damaged, "damaged part"), (reader.damaged, "damaged note")):
        if count:
            trace.warnings.append(f"Skipped {counted(count, what)} of the journal.")
    return trace


def _add_causes(history: History, causes: list[_Cause]) -> None:
    """Each follows its refusal."""
    failures = history.failures
    if history.times is None or not failures:
        return
    times = history.times[[each.event for each in failures]]
    for time, cause, limit in causes:
        if (at := int(np.searchsorted(times, time, side="right")) - 1) >= 0:
            failures[at] = failures[at]._replace(cause=cause, limit=limit)


class _Process:
    def __init__(self, notes: Notes, table: OriginTable) -> None:
        self._notes, self._table = notes, table
        self._columns: _Columns = {}
        self._places: dict[str, int] = {}
        self._origins: dict[int, int] = {}  # by the ids of the stack and the tags
        self.last_time: int | None = None

    def load(self, file: JournalFile, chunks: list[Chunk]) -> None:
        most = sum(chunk.length for chunk in chunks)
        if most >= (1 << 31) - 2:
            raise FormatError("a process has over 2**31 events, which is more than can be read")
        # Pages that are never written to take no memory.
        columns = {name: np.empty(most, kind) for name, kind in _COLUMNS.items()}
        count = 0
        for records in batches(file, chunks):
            for name, values in self._convert(records).items():
                columns[name][count : count + len(records)] = values
            count += len(records)
        self._columns = {name: column[:count] for name, column in columns.items()}
        if count:
            times = self._columns["times"]
            self.last_time = int(np.maximum.accumulate(times, out=times)[-1])

    def _convert(self, records: Records) -> _Columns:
        keys = records["stack"].astype(np.uint64) << np.uint64(32) | records["tags"]
        keys, key_of = np.unique(keys, return_inverse=True)
        ids, id_of = np.unique(records["place"], return_inverse=True)
        names = [self._notes.places.get(each, NO_PLACE) for each in ids.tolist()]
        places = [self._places.setdefault(name, len(self._places)) for name in names]
        return {
            "actions": records["stamp"].astype(np.uint8),
            "addresses": records["address"],
            "sizes": np.minimum(records["size"], np.uint64((1 << 63) - 1)),
            "streams": records["stream"],
            "origin_of": np.array(list(map(self._origin, keys.tolist())), np.int32)[key_of],
            "times": records["stamp"] >> np.uint64(8),
            "places": np.array(places, np.int32)[id_of],
        }

    def _origin(self, key: int) -> int:
        if key not in self._origins:
            self._origins[key] = self._table.number(self._notes.origin(*divmod(key, 1 << 32)))
        return self._origins[key]

    def histories(self) -> list[History]:
        """One for each place that has something to show. The columns are used up."""
        columns, actions = self._columns, self._columns["actions"]
        steps, mapped = self._steps(), self._mapped()
        label_at = np.flatnonzero(actions == Action.LABEL)
        label_addresses, labels = columns["addresses"][label_at], columns["origin_of"][label_at]
        causes = self._causes()
        places = columns.pop("places")
        places[(actions < Action.ALLOC) | (actions > Action.REFUSAL)] = -1
        if mapped:
            self._places.setdefault("cpu", len(self._places))
        names = sorted(self._places, key=trace_file.place_order)
        rows = [np.flatnonzero(places == self._places[name]).astype(np.int32) for name in names]
        del places, actions
        parts: list[_Columns] = [{} for _ in names]
        while columns:  # one at a time, so that the events are never held twice
            key, column = columns.popitem()
            for part, chosen in zip(parts, rows, strict=True):
                part[key] = column if len(chosen) == len(column) else column[chosen]
            del column
        label_after = [np.searchsorted(chosen, label_at.astype(np.int32)) - 1 for chosen in rows]
        del rows
        found = []
        for name, part, after in zip(names, parts, label_after, strict=True):
            history = self._history(name, part)
            self._label(history, blocks_at(history, label_addresses, after), labels)
            history.step_times, history.mapped = steps, mapped if name == "cpu" else []
            _add_causes(history, causes[self._places[name]])
            history.folded = self._notes.folded_on(name)
            if len(history.sizes) or history.failures or history.mapped or history.reserved.any():
                found.append(history)
        return found

    def _history(self, place: str, columns: _Columns) -> History:
        times, events = columns.pop("times"), Events(**columns)
        columns.clear()
        history = history_of(place, events, self._table.origins, keep_earlier=False)
        history.times = times
        add_segments(history, events)
        return history

    def _label(self, history: History, blocks: Longs, labels: Indices) -> None:
        found = blocks >= 0
        blocks, last = np.unique(blocks[found][::-1], return_index=True)
        roles.label(history, self._table, blocks, labels[found][::-1][last])

    def _causes(self) -> dict[int, list[_Cause]]:
        """By place."""
        at = np.flatnonzero(self._columns["actions"] == Action.CAUSE)
        keys = "places", "times", "sizes", "addresses"
        found = defaultdict(list)
        for place, time, code, limit in zip(
            *(self._columns[key][at].tolist() for key in keys), strict=True
        ):
            if code < len(CAUSES):
                found[place].append((time, CAUSES[code], limit or None))
        return found

    def _steps(self) -> Longs:
        """A folded event stands for several steps, which are taken to have come evenly."""
        are_steps = self._columns["actions"] == Action.STEP
        times, counts = self._columns["times"][are_steps], self._columns["sizes"][are_steps]
        if not (counts > 1).any():
            return np.asarray(times, np.int64)
        ends = np.cumsum(counts.clip(1, 1 << 32))
        numbers = np.linspace(1, ends[-1], min(int(ends[-1]), _MOST_STEPS))
        first = 2 * times[0] - times[1] if len(times) > 1 else times[0]
        found = np.interp(numbers, np.append(0, ends), np.append(max(first, 0), times))
        return np.asarray(found, np.int64)

    def _mapped(self) -> list[Mapped]:
        actions = self._columns["actions"]
        at = np.flatnonzero((actions == Action.MAPPED) | (actions == Action.UNMAPPED))
        keys = "actions", "addresses", "sizes", "origin_of", "times"
        found: dict[tuple[int, int], Mapped] = {}  # one that comes back is not a second one
        for action, address, size, origin, time in zip(
            *(self._columns[key][at].tolist() for key in keys), strict=True
        ):
            known = found.get((address, size))
            if action == Action.MAPPED:
                module = self._table.origins[origin].module
                found[address, size] = Mapped(size, module, known.since if known else time, None)
            elif known:
                found[address, size] = known._replace(until=time)
        return list(found.values())
