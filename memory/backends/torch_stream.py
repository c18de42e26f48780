"""torch's streams and events, behind our protocols."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch

from memory._native.devices import RawEvent, RawStream
from memory.backends import pending
from memory.backends.all_streams import Scan
from memory.interface.backend import Backend
from memory.interface.place import Place
from memory.interface.streams import Done, Event, Stream


@attrs.frozen
class TorchEvent(Event):
    kind: str
    native: Any

    def query(self) -> bool:
        return bool(self.native.query())

    def synchronize(self) -> None:
        self.native.synchronize()
        pending.poll()


class _StreamOfTorch(Stream):
    def launch(self, fn: Callable[..., object], /, *args: Any) -> None:
        """torch queues the operators that it calls."""
        with self:
            fn(*args)


class TorchStream(_StreamOfTorch):
    _outlives_its_work = True  # its back end holds it
    backend: Any

    def __init__(
        self, backend: Any, place: Place, native: Any, handle: int | None, raw: RawStream | None
    ) -> None:
        """`handle` is the driver's, and `raw` reaches that without torch."""
        self.backend, self.place, self.native = backend, place, native
        self.priority = getattr(native, "priority", 0)
        self._id, self._label, self._raw = native.stream_id, handle, raw
        # torch numbers its own streams, and knows any other by its handle.
        self._external = bool(handle) and handle == self._id
        self._torch_records = backend.cache.records_streams()

    @functools.cached_property
    def ptr(self) -> int:
        handle = self.backend.vendor.stream_handle(self.native)
        return super().ptr if handle is None else int(handle)

    def record_event(self) -> Event:
        if self._raw is not None:
            return self._raw.record()
        return TorchEvent(self.place.kind, self.native.record_event())

    def wait_event(self, event: Event) -> None:
        if isinstance(event, RawEvent) and self._raw is not None:
            self._raw.wait(event)
        elif isinstance(event, Scan) and self._raw is not None:
            event.hold_back(self._raw)
        elif isinstance(event, TorchEvent) and event.kind == self.place.kind:
            self.native.wait_event(event.native)
        elif isinstance(event, torch.Event):
            self.native.wait_event(event)
        else:
            super().wait_event(event)  # one driver cannot wait for another

    def _follow(self, stream: object, event: Any) -> None:
        self.wait_event(event)

    def synchronize(self) -> None:
        (self._raw or self.native).synchronize()
        pending.poll()

    def can_wait(self) -> bool:
        if self.backend.lost_in_fork or self.backend.capturing():
            return False
        return self._raw is None or self._external or not self._raw.is_capturing()

    def _can_queue_wait(self, other: TorchStream, event: Event | None) -> bool:
        """A capture can wait only for its own work, and waiting for that joins it."""
        if not self.backend.capturing():
            return self._raw is None or not self._raw.is_capturing() if event else other.can_wait()
        return event is None and other._raw is not None and other._raw.is_capturing()


class OnlyStream(_StreamOfTorch):
    """The one queue of a device whose module has no streams, such as MPS."""

    def __init__(self, backend: Backend, place: Place, module: Any) -> None:
        self.backend, self.place = backend, place
        self._event_type = getattr(module, "Event", None)

    def record_event(self) -> Event:
        if self._event_type is None:
            self.backend.synchronize(self.place.index or 0)
            return Done()
        event = self._event_type()
        event.record()
        return TorchEvent(self.place.kind, event)
