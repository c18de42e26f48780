"""The lazy map from places to contexts."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import memory
from device_contexts._context import DeviceContext
from memory import PlaceLike, current_place


class DeviceContextPool:
    """Builds each context on first use: `DeviceContextPool(own_stream=True).get("cuda:0")`.

    With `places` it serves those alone, and otherwise any that is present. They use the device's
    default stream, unless `own_stream` or a priority is given.
    """

    def __init__(
        self,
        places: Iterable[PlaceLike] | None = None,
        *,
        own_stream: bool = False,
        stream_priority: int = 0,
    ) -> None:
        self._own_stream, self._priority = own_stream, stream_priority
        self._cells: dict[memory.Place, memory.ContextCell[DeviceContext]] = {}
        self._fixed = places is not None
        self._emplace(places or ())

    def _emplace(self, places: Iterable[PlaceLike]) -> None:
        memory.emplace_device_contexts(
            self._cells,
            places,
            DeviceContext,
            own_stream=self._own_stream,
            stream_priority=self._priority,
        )

    def get(self, place: PlaceLike | int | None = None) -> DeviceContext:
        """The context of a place, by default the current one. What is current stays so."""
        resolved = current_place(place)
        if resolved not in self._cells:
            if self._fixed:
                served = ", ".join(map(str, self._cells)) or "no place"
                raise memory.PlaceError(f"this pool has {served}, and not {resolved}")
            self._emplace([resolved])
        return self._cells[resolved].get()

    def __repr__(self) -> str:
        served = ", ".join(map(str, self._cells)) or "no place"
        return f"<DeviceContextPool of {served}{'' if self._fixed else ' so far'}>"


# The shared pool under its own key, and its contexts by the spellings that always mean them.
_shared: dict[Any, Any] = {}
_POOL = object()
_table = memory.MemoryUtils.instance()
_table.watch(_shared.clear, "emplace_device_contexts")


def get(place: PlaceLike | int | None = None) -> DeviceContext:
    """The shared context of a place, by default the current accelerator, else the CPU.

    An int is an index of the current accelerator's kind: `device_contexts.get(1)`. It does not
    switch the device.
    """
    try:
        context: DeviceContext = _shared[_table.current_place(None) if place is None else place]
        return context
    except (KeyError, TypeError, memory.NotInitializedError):
        pass
    return _look_up(place)


def _look_up(place: PlaceLike | int | None) -> DeviceContext:
    if not memory.is_initialized():
        raise memory.NotInitializedError("device_contexts.get() was called before memory.init()")
    pool: DeviceContextPool = _shared.get(_POOL) or _shared.setdefault(_POOL, DeviceContextPool())
    context = pool.get(place)
    _shared[context.place] = context
    is_fixed = (
        not isinstance(place, numbers.Integral | int | None)
        and memory.Place.of(place) is context.place
    )
    if is_fixed and len(_shared) < 1024:
        _shared[place] = context
    return context


def freest(kind: str | None = None) -> memory.Place:
    """The place of a kind that has the most headroom: `device_contexts.get(freest())`.

    The kind defaults to the current accelerator's. Of equals, the lowest index wins.
    """
    first = memory.current_place(0 if kind is None else memory.Place(kind, 0))
    same_kind = [place for place in memory.places() if place.kind == first.kind]
    return max(same_kind, key=memory.headroom) if len(same_kind) > 1 else first
