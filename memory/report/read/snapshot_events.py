"""The events of a snapshot as columns, and the checks on the values in its records."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from memory._errors import FormatError
from memory._native.record import Action
from memory.recording.origins import OriginTable, column
from memory.recording.trace_file import WORDS, shown
from memory.report.read.history import Addresses, Longs, Mask
from memory.report.read.matching import Events

Record = dict[str, Any]  # an event, a segment or a block, as the file has it
DAMAGE = (KeyError, IndexError, TypeError, ValueError, AttributeError)

_ACTIONS = {word: action for action, word in WORDS.items() if action != Action.FREE_REQUESTED}
_BATCH = 1000  # as many as the pickler appends at once
_ON_BLOCKS = {Action.ALLOC, Action.FREE, Action.FREE_COMPLETED}


class Streams(dict[int, int]):
    """Labels that count from 0, where torch gives pointers."""

    def of_all(self, streams: list[Any]) -> list[int]:
        if set(map(type, streams)) != {int}:
            streams = [stream if type(stream) is int else 0 for stream in streams]
        for stream in dict.fromkeys(streams):
            self.setdefault(stream, len(self))
        return list(map(self.__getitem__, streams))


@attrs.frozen(eq=False)
class _Batch:
    events: Events
    times: Longs | None


class EventReader:
    """For one file. As dicts, events take ten times the memory that they take as columns."""

    def __init__(self, compacts: bool = False, may_be_ours: bool = True) -> None:
        self._may_be_ours = may_be_ours
        self.table, self.streams = OriginTable(), Streams()
        self.has_compacted, self._compacts = False, compacts

    def compact(self, items: list[Any]) -> None:
        """Turns the newest events of a list that is being unpickled into columns.

        It empties their dicts, which the unpickler keeps. A file that refers to one of them again
        will then seem damaged.
        """
        if not self._compacts or len(items) < _BATCH:
            return
        if all(type(items[at]) is dict and "action" in items[at] for at in (-1, -_BATCH)):
            try:
                batch = self._batch(records := items[-_BATCH:], self._may_be_ours)
            except DAMAGE:
                self._compacts = False  # `read` will say where the damage is
                return
            items[-_BATCH:], self.has_compacted = [batch], True
            for record in records:
                record.clear()

    def read(self, items: list[Any], place: str, ours: bool) -> tuple[Events, Longs | None]:
        """The events, and their `time_us` if all have one."""
        batches = [self._batch([], ours)]
        count = 0
        for compacted, run in itertools.groupby(items, key=lambda item: type(item) is _Batch):
            while part := list(itertools.islice(run, 1 if compacted else _BATCH)):
                batches.append(part[0] if compacted else self._located(part, place, count, ours))
                count += len(batches[-1].events.actions)
        columns = zip(*(attrs.astuple(each.events, recurse=False) for each in batches), strict=True)
        events = Events(*map(np.concatenate, columns))
        if (
            not ours
        ):  # our free events carry the allocation's stack, and torch's may carry their own
            events.origin_of[events.are(Action.FREE, Action.FREE_COMPLETED)] = 0
        times = [batch.times for batch in batches if batch.times is not None]
        complete = len(times) == len(batches)
        return events, np.maximum.accumulate(np.concatenate(times)) if complete else None

    def _located(self, records: list[Record], place: str, first: int, with_frees: bool) -> _Batch:
        """Like `_batch`, and says which event is damaged."""
        with contextlib.suppress(*DAMAGE):
            return self._batch(records, with_frees)
        for number, record in enumerate(records, first):
            try:
                self._batch([record], with_frees)
            except DAMAGE as error:
                raise damaged(f"event {number} of {place}", error) from None
        raise FormatError(f"the events of {place} are damaged")

    def _batch(self, records: list[Record], with_frees: bool) -> _Batch:
        names = [record["action"] for record in records]
        if set(map(type, names)) != {str}:
            names = [name if type(name) is str else "" for name in names]
        actions = bytes(map(_ACTIONS.get, names, itertools.repeat(0)))
        blank: list[Any] = [np.zeros(len(records), kind) for kind in ("u8", "i8", "i4", "i4")]
        events = Events(np.frombuffer(actions, np.uint8), *blank)

        def chosen(mask: Mask) -> Iterator[Record]:
            return itertools.compress(records, mask.tobytes())

        known, on_blocks = events.actions != 0, events.are(*_ON_BLOCKS)
        owned = events.are(Action.REFUSAL, *(_ON_BLOCKS if with_frees else [Action.ALLOC]))
        events.addresses[on_blocks] = _wholes([each["addr"] for each in chosen(on_blocks)], 64)
        events.sizes[known] = _wholes([each["size"] for each in chosen(known)], 63)
        events.streams[known] = self.streams.of_all(list(column(chosen(known), "stream")))
        events.origin_of[owned] = self.table.of_records(list(chosen(owned)))
        return _Batch(events, microseconds(list(column(records, "time_us"))))


def microseconds(stamps: list[Any]) -> Longs | None:
    """Never falling. None unless all are times that can be held in nanoseconds."""
    return np.maximum.accumulate(np.array(stamps, np.int64)) if _all_fit(stamps, 53) else None


def _wholes(values: list[Any], bits: int) -> Addresses:
    return np.array(values if _all_fit(values, bits) else [whole(v, bits) for v in values], "u8")


def _all_fit(values: list[Any], bits: int) -> bool:
    if not values:
        return True
    return set(map(type, values)) == {int} and min(values) >= 0 and max(values) < 1 << bits


def whole(value: Any, bits: int = 63) -> int:
    """An address of 64 bits may be written with a sign, as torch does for an XPU."""
    if type(value) is int:
        if 0 <= value < 1 << bits:
            return value
        if bits == 64 and -(1 << 63) <= value < 0:
            return value + (1 << 64)
    raise ValueError(f"expected a whole number, got {shown(value)}")


def a_list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError(f"expected a list, got {shown(value)}")
    return value


def a_string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected a string, got {shown(value)}")
    return value


def damaged(where: str, error: Exception) -> FormatError:
    cause = f"{error} is missing" if isinstance(error, KeyError) else error
    return FormatError(f"{where} is damaged: {cause}")
