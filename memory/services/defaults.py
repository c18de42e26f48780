"""The slots that can be derived from those which a table has. No allocator of ours is loaded.

Each reads the table as it is called, and so follows an `override`.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import attrs

from memory._errors import InvalidValueError, UnsupportedError
from memory._native.handles import Allocation
from memory.backends import pending
from memory.backends.devices import Devices, default_devices
from memory.interface import functions
from memory.interface.place import Place, PlaceLike
from memory.interface.protocols import Allocator
from memory.interface.records import Usage
from memory.interface.slots import MemoryMethods
from memory.interface.streams import Stream, StreamLike
from memory.services.block_streams import Ordering
from memory.services.contexts import Contexts
from memory.services.copying import Copies
from memory.services.measuring import Measurement, PeakScope, SharedPeakScope
from memory.services.wrapping import wrap

Slots = dict[str, Callable[..., Any]]


def derived_from(given: MemoryMethods) -> Slots:
    """The table's own slots overrule these, so none of them ends up calling itself."""
    slots: Slots = {}
    if given.alloc or given.allocator_facade:
        slots |= _default_device_slots()
        slots |= {"alloc": _alloc, "allocator_facade": _Facade, "grow_buffer": _grow_buffer}
        slots["release"] = functools.partial(_release, bool(given.allocator_facade))
    if given.counter:
        slots["stat_current"] = lambda stat, place: functions.counter(stat, place).current
        slots["stat_peak"] = lambda stat, place: functions.counter(stat, place).peak
    elif given.stats:
        slots["stat_current"] = _from_stats
        slots["stat_peak"] = lambda stat, place: _from_stats(stat, place, "_peak")
    if given.stat_current or "stat_current" in slots:
        slots |= {"counter": _Counter, "headroom": _headroom}
        if given.reset_peak and (given.stat_peak or "stat_peak" in slots):
            slots["measure"] = lambda place, stat: Measurement(_Counter(stat, place))
        if not given.set_limit:
            slots["get_limit"] = lambda place: None
    return slots


def device_slots(
    devices: Devices, copies: Copies, allocator_of: Callable[[Place, Stream | None], Allocator]
) -> Slots:
    """Those that need back ends, and no particular allocator."""
    ordering = Ordering(devices)
    return {
        "copy": copies.slot(),
        "record_stream": ordering.record_stream,
        "in_same_stream": ordering.in_same_stream,
        "usage": functools.partial(_usage, devices),
        "emplace_device_contexts": Contexts(devices, allocator_of).emplace,
        "init_devices": devices.init_devices,
        "device_info": devices.info,
        "get_backend": devices.get_backend,
        "places": devices.places,
        "current_place": devices.current.current_place,
        "set_current": devices.set_current,
        "use": devices.use,
    }


@functools.cache
def _default_device_slots() -> Slots:
    return device_slots(default_devices(), Copies(default_devices(), _staging_block), _Allocator)


def _staging_block(place: Place, nbytes: int, stream: Stream | None) -> Allocation:
    """The table's allocator need not have host memory."""
    if place.is_host:
        return wrap(bytearray(nbytes), None, place)
    return functions.alloc(place, nbytes, stream=stream)


def _usage(devices: Devices, place: PlaceLike) -> Usage:
    resolved = devices.resolve(place)
    return Usage(*devices.backend(resolved.kind).usage(resolved.index or 0))


def _alloc(place: PlaceLike, nbytes: int, *, stream: StreamLike | None = None) -> Any:
    return functions.allocator_facade().get(place, stream).allocate(nbytes)


def _grow_buffer(
    buffer: Allocation, nbytes: int, tag: str | None, move: Callable[[], None]
) -> None:
    move()


def _release(has_facade: bool, place: PlaceLike | None) -> int:
    """Freed blocks that wait for streams go back to the allocator first."""
    released = 0
    for each in functions.places() if place is None else [functions.current_place(place)]:
        pending.drain(each, time.monotonic() + (0.1 if each.is_host else 3600))
        if has_facade:
            released += functions.allocator_facade().get(each).release() or 0
    return released


@attrs.frozen
class _Allocator:
    place: PlaceLike
    stream: StreamLike | None = None

    def allocate(self, nbytes: int, /) -> Allocation:
        return functions.alloc(self.place, nbytes, stream=self.stream)

    def release(self) -> int:
        return functions.release(self.place)


class _Facade:
    def get(self, place: PlaceLike, stream: StreamLike | None = None) -> Allocator:
        return _Allocator(Place.of(place), stream)

    def set(self, place: PlaceLike, allocator: Allocator | None) -> None:
        raise UnsupportedError("this table has no slot 'allocator_facade'; override its 'alloc'")


def _from_stats(stat: str, place: PlaceLike, suffix: str = "") -> int:
    figure: int | None = getattr(functions.stats(place), f"{stat}{suffix}", None)
    if figure is None:
        raise InvalidValueError(f"the table's stats of {place} have no {stat + suffix!r}")
    return figure


@attrs.frozen
class _Counter:
    stat: str
    place: PlaceLike

    @property
    def current(self) -> int:
        return functions.stat_current(self.stat, self.place)

    @property
    def peak(self) -> int:
        return functions.stat_peak(self.stat, self.place)

    def open_scope(self) -> PeakScope:
        return SharedPeakScope(self, lambda: functions.reset_peak(self.place))


def _headroom(place: PlaceLike) -> int:
    free, limit = functions.usage(place).free, functions.get_limit(place)
    if limit is None:
        return free
    return min(free, max(limit - functions.stat_current("allocated", place), 0))
