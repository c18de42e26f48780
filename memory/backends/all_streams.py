"""All the streams that torch has on a CUDA device, taken as one.

torch does not tell us on which of them it uses our pinned or virtual memory. They are few, though:
the default stream, and a ring for each priority, whose streams it hands out in turn.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

import attrs

from memory._native.devices import RawEvent, RawStream, not_idle
from memory.interface.backend import Backend
from memory.interface.place import Place
from memory.interface.streams import Event, Stream


class AllStreams(Stream):
    """It is only waited for. After each scan of the streams it rests `spacing` times as long."""

    _outlives_its_work = True

    def __init__(
        self, backend: Backend, index: int, streams: Callable[[], list[RawStream]], spacing: int
    ) -> None:
        self.backend, self.place = backend, Place(backend.kind, index)
        self._streams, self._spacing = streams, spacing
        self._next = Scan(self)
        self._not_before = 0.0
        self._captured: RawStream | None = None  # the one that stopped the last scan

    def record_event(self) -> Event:
        return self._next

    def synchronize(self) -> None:
        self.backend.synchronize(self.place.index or 0)

    def can_wait(self) -> bool:
        return not (self.backend.capturing() or (self._captured and self._captured.is_capturing()))

    def _hurry(self) -> None:
        self._not_before = 0.0

    def _scan(self, scan: Scan) -> list[RawEvent] | None:
        """An event on each busy stream, or None if that has to wait."""
        streams, start = self._streams(), time.monotonic()
        if start < self._not_before:
            return None
        if self._next is scan:
            self._next = Scan(self)
        events = []
        for stream in not_idle(streams):
            event = None if stream.is_capturing() else stream.record()
            if event is None or event.captured or stream.is_capturing():
                self._captured = stream
                return None
            events.append(event)
        self._not_before = start + self._spacing * (time.monotonic() - start)
        return events


class Scan(Event):
    """Serves all who ask before it is made, since it covers no less for being late."""

    def __init__(self, streams: AllStreams) -> None:
        self._streams = streams
        self._events: list[RawEvent] | None = None

    def query(self) -> bool:
        events = self._streams._scan(self) if self._events is None else self._events
        if events is None:
            return False
        self._events = busy = [event for event in events if not event.query()]
        return not busy

    def synchronize(self) -> None:
        self._streams.synchronize()

    def hold_back(self, stream: RawStream) -> None:
        """Queues a wait for it."""
        if not self.query() and self._events is None:
            self.synchronize()
        for event in self._events or ():
            stream.wait(event)


class UnknownStreams(Stream):
    """Those of other libraries on a device. Any may have been destroyed, so none can be asked.

    Only waiting for the whole device shows that they are done. A free must not, so what waits for
    them is let go by the next call that does.
    """

    _outlives_its_work = True

    def __init__(self, known: AllStreams) -> None:
        self.backend, self.place, self._known = known.backend, known.place, known
        self._tickets = itertools.count(1)
        self.last_ticket = self.passed = (
            0  # the newest that is awaited, and that a wait has covered
        )

    def record_event(self) -> Event:
        self.last_ticket = ticket = next(self._tickets)
        return _DeviceWait(self, ticket)

    def synchronize(self) -> None:
        self._known.synchronize()

    def can_wait(self) -> bool:
        return self._known.can_wait()

    def _catch_up(self) -> None:
        if self.passed < self.last_ticket and self.can_wait():
            self.synchronize()


@attrs.frozen
class _DeviceWait(Event):
    streams: UnknownStreams
    ticket: int

    def query(self) -> bool:
        return self.streams.passed >= self.ticket

    def synchronize(self) -> None:
        self.streams.synchronize()
