"""Reads a snapshot into histories, counting the blocks that were live before recording began."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from memory._errors import FormatError
from memory._native.record import Action
from memory.recording import trace_file
from memory.recording.origins import Stack, module_of
from memory.recording.owners import BEFORE_RECORDING, as_text, counted
from memory.report.read import roles
from memory.report.read.history import History, Indices, Longs, Mapped, Trace
from memory.report.read.matching import Events, blocks_at, history_of, summable
from memory.report.read.snapshot_events import (
    DAMAGE,
    EventReader,
    Record,
    a_list,
    a_string,
    damaged,
    microseconds,
    whole,
)

_ACTIVE = ("active_allocated", "active_pending_free", "active_awaiting_free")
_MOST_PLACES = 1024
_EARLIER = Stack()
_EARLIER.lines = BEFORE_RECORDING, ""


class _Block(NamedTuple):
    address: int
    size: int
    stream: int
    origin: int


def read(snapshot: Any, events: EventReader | None = None) -> Trace:
    """A history for each device that has segments or events."""
    if isinstance(snapshot, list):  # torch.cuda.memory_snapshot() gives the segments alone
        snapshot = {"segments": snapshot}
    if not isinstance(snapshot, dict) or "segments" not in snapshot:
        kind = type(snapshot).__name__
        raise FormatError(f"it holds a {kind} with no 'segments', not a snapshot")
    ours = snapshot.get(trace_file.KEY, {"version": trace_file.VERSION})
    version = ours.get("version") if isinstance(ours, dict) else None
    if version != trace_file.VERSION:
        raise trace_file.other_version(version, trace_file.VERSION)
    return _Reader(snapshot, events or EventReader()).trace()


class _Reader:
    def __init__(self, snapshot: Record, events: EventReader) -> None:
        self._snapshot, self._ours = snapshot, snapshot.get(trace_file.KEY) or {}
        self._events, self._table = events, events.table
        self._seen: set[int] = set()

    def trace(self) -> Trace:
        ours, where = self._ours, "its list of segments"
        try:
            segments: dict[int, list[Record]] = {}
            for segment in a_list(self._snapshot["segments"]):
                segments.setdefault(whole(segment.get("device", 0)), []).append(segment)
            where = "its lists of events"
            lists = map(self._unshared, a_list(self._snapshot.get("device_traces") or []))
            events = {device: records for device, records in enumerate(lists) if records}
            where = "its list of places"
            if len(devices := sorted({*segments, *events})) > _MOST_PLACES:
                raise ValueError(f"it has {len(devices):,}, and the most is {_MOST_PLACES:,}")
            names = [as_text(a_string(ours["places"][d])) if ours else f"cuda:{d}" for d in devices]
            dropped = whole(ours["dropped"]) if ours and devices else 0
            where = "its list of steps"
            steps = microseconds(a_list(ours.get("steps") or []))
            where = "its list of mapped parameters"
            mapped = [
                Mapped(whole(each["size"]), module_of(each.get("module")), 0, None)
                for each in a_list(ours.get("mapped") or [])
            ]
        except DAMAGE as error:
            raise damaged(where, error) from None
        if mapped and "cpu" not in names:
            devices, names = [-1, *devices], ["cpu", *names]
        histories = [
            self._history(name, events.get(device, []), segments.get(device, []))
            for device, name in zip(devices, names, strict=True)
        ]
        trace = Trace(histories)
        clocks = [h.times for h in histories if h.times is not None and h.events]
        start = min((int(times[0]) for times in clocks), default=0)
        if clocks:
            trace.start = start * 1000
            trace.last_event = (max(int(times[-1]) for times in clocks) - start) * 1000
        for history in histories:
            history.dropped, history.mapped = dropped, mapped if history.place == "cpu" else []
            if history.times is not None:
                history.times = (history.times - start) * 1000
                if steps is not None and clocks:
                    history.step_times = (steps[steps >= start] - start) * 1000
        roles.assign(histories, roles.Phases())
        return trace

    def _unshared(self, value: Any) -> list[Any]:
        """A small file could otherwise stand for any number of blocks and events."""
        if a_list(value) and id(value) in self._seen:
            raise ValueError("the same list is used twice")
        self._seen.add(id(value))
        return a_list(value)

    def _history(self, place: str, records: list[Record], segments: list[Record]) -> History:
        events, times = self._events.read(records, place, bool(self._ours))
        history = history_of(place, events, self._table.origins, keep_earlier=True)
        history.times = times
        freed = np.flatnonzero((history.died < history.events) & (history.born >= 0))
        freed = freed[events.actions[history.died[freed]] != Action.ALLOC]
        self._label(history, freed, events.origin_of[history.died[freed]])
        try:
            reserved, blocks = self._read_segments(history, segments)
        except DAMAGE as error:
            raise damaged(f"a segment of {place}", error) from None
        _add_reserved(history, events, reserved)
        self._add_final_blocks(history, blocks)
        self._name_earlier_blocks(history)
        return history

    def _name_earlier_blocks(self, history: History) -> None:
        earlier = np.flatnonzero(history.born < 0)
        used, which = np.unique(history.origin_of[earlier], return_inverse=True)
        origins = (self._table.origins[number] for number in used.tolist())
        numbers = [
            self._table.number(each if each.frames else each._replace(stack=_EARLIER))
            for each in origins
        ]
        history.origin_of[earlier] = np.array(numbers, np.int32)[which]

    def _read_segments(self, history: History, segments: list[Record]) -> tuple[int, list[_Block]]:
        reserved, stranded, streams = 0, [], self._events.streams
        blocks: list[_Block] = []
        for segment in segments:
            reserved = whole(reserved + whole(segment["total_size"]))
            address, gaps, before = whole(segment["address"], bits=64), [], len(blocks)
            (stream,) = streams.of_all([segment.get("stream")])
            for block in self._unshared(segment["blocks"]):
                size = whole(block["size"])
                if block["state"] not in _ACTIVE:
                    gaps.append(size)
                else:
                    record = (block.get("history") or [block])[0]  # up to torch 2.0
                    nbytes = whole(record.get("real_size", block.get("requested_size", size)))
                    origin = self._table.of_record(record)
                    blocks.append(_Block(whole(address, 64), nbytes, stream, origin))
                address += size
            if len(blocks) > before:
                stranded += gaps
            else:
                history.idle += sum(gaps)
        history.gaps = summable(np.array(stranded, np.int64), history.place)
        return reserved, blocks

    def _add_final_blocks(self, history: History, blocks: list[_Block]) -> None:
        """Those that the events do not leave live were there before the first."""
        addresses = np.array([block.address for block in blocks], np.uint64)
        sizes, streams, origins = np.array([b[1:] for b in blocks], np.int64).reshape(-1, 3).T
        found = blocks_at(history, addresses, np.full(len(blocks), history.events - 1))
        known = found >= 0
        self._label(history, found[known], origins[known].astype(np.int32))
        left = int(np.count_nonzero(history.died == history.events))
        if missing := left - len(np.unique(found[known])):
            _contradiction(
                history, f"they lack {counted(missing, 'block')} that the events leave live"
            )
        if freed := int(np.isin(addresses[~known], history.addresses).sum()):
            _contradiction(
                history, f"they hold {counted(freed, 'block')} that the events have freed"
            )
        count = len(blocks) - int(known.sum())
        history.addresses = np.append(history.addresses, addresses[~known])
        history.sizes = summable(np.append(history.sizes, sizes[~known]), history.place)
        history.streams = np.append(history.streams, streams[~known].astype(np.int32))
        history.origin_of = np.append(history.origin_of, origins[~known].astype(np.int32))
        history.born = np.append(history.born, np.full(count, -1, np.int32))
        history.died = np.append(history.died, np.full(count, history.events, np.int32))

    def _label(self, history: History, blocks: Longs, origins: Indices) -> None:
        """A later record of a block may know its role."""
        used, which = np.unique(origins, return_inverse=True)
        has_role = np.array([self._table.origins[each].role != "" for each in used], np.bool_)[
            which
        ]
        roles.label(history, self._table, blocks[has_role], origins[has_role])


def _add_reserved(history: History, events: Events, at_the_end: int) -> None:
    grows = events.are(Action.SEGMENT_ALLOC, Action.SEGMENT_MAP)
    at = np.flatnonzero(grows | events.are(Action.SEGMENT_FREE, Action.SEGMENT_UNMAP))
    sizes = summable(np.append(events.sizes[at], at_the_end), history.place)[:-1]
    totals = np.concatenate([[0], np.cumsum(np.where(grows[at], sizes, -sizes))])
    history.reserved_at = np.concatenate([[-1], at])
    history.reserved = totals + (at_the_end - totals[-1])
    if history.reserved.min() < 0:
        _contradiction(history, "they are smaller than what the events leave reserved")


def _contradiction(history: History, how: str) -> None:
    history.warnings.append(
        f"The segments of {history.place} contradict its events, so the figures may be wrong: "
        f"{how}."
    )
