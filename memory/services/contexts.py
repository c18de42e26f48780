"""Lazy cells that gather a place's stream and allocators into a context."""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableMapping
from typing import Generic, TypeVar

import attrs

from memory._errors import InvalidTypeError, StateError
from memory.backends.devices import Devices, stream_reader
from memory.interface.place import CPU, PINNED, Place, PlaceLike
from memory.interface.protocols import Allocator, ContextCell, ContextParts
from memory.interface.streams import Stream, check_priority
from memory.interface.threads import ProcessLock

T = TypeVar("T")


class _Cell(Generic[T]):
    def __init__(self, build: Callable[[], T]) -> None:
        self._build = build
        self._lock = ProcessLock()
        self._result: list[T] = []

    @property
    def built(self) -> bool:
        return bool(self._result)

    def get(self) -> T:
        if not self._result:
            lock = self._lock()
            if lock._is_owned():  # type: ignore[attr-defined]
                raise StateError("make_context asked for the context that it is making")
            with lock:
                if not self._result:
                    self._result.append(self._build())
        return self._result[0]


@attrs.frozen
class Contexts:
    devices: Devices
    allocator_of: Callable[[Place, Stream | None], Allocator]  # which follows the facade's `set`

    def emplace(
        self,
        contexts: MutableMapping[Place, ContextCell[T]],
        places: Iterable[PlaceLike],
        make_context: Callable[[ContextParts], T],
        *,
        own_stream: bool = False,
        stream_priority: int = 0,
    ) -> None:
        if not callable(make_context):
            raise InvalidTypeError(f"make_context must be callable, got {make_context!r}")
        priority = check_priority(stream_priority)

        def cell(place: Place) -> _Cell[T]:
            return _Cell(lambda: make_context(self._parts(place, own_stream, priority)))

        for place in self.devices.resolve_all(places):
            contexts.setdefault(place, cell(place))

    def _parts(self, place: Place, own_stream: bool, priority: int) -> ContextParts:
        backend, index = self.devices.backend(place.kind), place.index or 0
        own = own_stream or priority != 0
        stream = backend.new_stream(index, priority) if own else backend.default_stream(index)
        reader = stream_reader(backend, index)
        return ContextParts(
            place=place,
            backend=backend,
            stream=stream,
            current_stream=reader.get if reader else None,
            allocator=self.allocator_of(place, None if place.is_host else stream),
            host_allocator=self.allocator_of(CPU, None),
            pinned_allocator=self.allocator_of(PINNED, None),
        )
