"""The stat slots: our counters, torch's, and scopes over either."""

from __future__ import annotations

import contextlib
from typing import Any, Protocol, Self

import attrs

from memory._errors import InvalidValueError, StateError, UnsupportedError
from memory._native.pool import Routes, last_refusal
from memory.allocators.arena import Arena
from memory.allocators.arenas import Arenas
from memory.backends import pending
from memory.interface.backend import Backend
from memory.interface.place import CPU, Place, PlaceLike
from memory.interface.records import Refusal, Stats, TagStats, Usage
from memory.interface.signals import LiveObjects, entering, uninterrupted
from memory.interface.sizes import format_size
from memory.interface.threads import ProcessLock
from memory.job.figures import job_headroom

STATS = ("allocated", "reserved", "torch_allocated", "torch_reserved")


class _PeakScope(Protocol):
    @property
    def peak(self) -> int: ...

    @property
    def delta(self) -> int: ...

    def stop(self) -> None: ...


class _Source(Protocol):
    @property
    def current(self) -> int: ...

    @property
    def peak(self) -> int: ...

    def open_scope(self) -> _PeakScope: ...


class Counters:
    def __init__(self, arenas: Arenas) -> None:
        self._arenas = arenas
        self.routes = Routes()  # read by the native router

    def _up_to_date(self, place: PlaceLike) -> Arena:
        arena = self._arenas.get(place)
        arena.strategy.collect()
        return arena

    def counter(self, stat: str, place: PlaceLike) -> _Source:
        name = stat.lower() if isinstance(stat, str) else None
        if name is None or name not in STATS:
            raise InvalidValueError(f"stat must be one of {', '.join(STATS)}, got {stat!r}")
        arena, figure = self._up_to_date(place), name.removeprefix("torch_")
        if figure != name and not arena.backend._owns_all_tensors:
            if not arena.backend._has_torch_stats:
                hint = f"; after memory.install(), {figure!r} covers tensors" * (arena.place is CPU)
                raise UnsupportedError(f"torch keeps no {stat!r} for {arena.place}{hint}")
            return _TorchCounter(arena.backend, arena.index, figure)
        counter = arena.ledger.counter(figure == "reserved")
        if arena.strategy.frees_elsewhere:
            return counter
        reader = arena.index_reader_for(place)
        if reader is None or arena.backend.started(arena.index):  # reading would start it
            self.routes.add(stat, place, counter, reader, arena.index)
        return counter

    def reset_peak(self, place: PlaceLike) -> None:
        self._up_to_date(place).ledger.reset_peaks()

    def measure(self, place: PlaceLike, stat: str = "allocated") -> Measurement:
        return Measurement(self.counter(stat, place))

    def usage(self, place: PlaceLike) -> Usage:
        arena = self._arenas.get(place)
        return Usage(*arena.backend.usage(arena.index))

    def headroom(self, place: PlaceLike) -> int:
        arena = self._up_to_date(place)
        pending.poll()
        room = arena.ledger.room()
        try:
            room = min(room, arena.device_room())
        except UnsupportedError:  # the device does not say what is free
            if room >= 1 << 63:
                raise
        in_job = job_headroom() if arena.backend._in_host_memory else None
        return room if in_job is None else min(room, in_job)

    def stats(self, place: PlaceLike) -> Stats:
        arena = self._up_to_date(place)
        more: dict[str, Any] = {"rss": arena.backend._resident_bytes()}
        for stat in ("torch_allocated", "torch_reserved"):
            with contextlib.suppress(UnsupportedError):
                more[stat] = self.counter(stat, arena.place).current
        return Stats(place=arena.place, **arena.ledger.totals(), **more)

    def tag_stats(self, place: PlaceLike) -> dict[str, TagStats]:
        rows = sorted(self._up_to_date(place).ledger.tags(), key=lambda row: -row[1])
        return {row[0]: TagStats(*row[1:]) for row in rows}


def last_oom() -> Refusal | None:
    if (fields := last_refusal()) is None:
        return None
    return Refusal(place=Place.of(fields.pop("place")), **fields)


class Measurement:
    def __init__(self, counter: _Source) -> None:
        self._counter = counter
        self._scope: _PeakScope | None = None

    @entering
    def __enter__(self) -> Self:
        if self._scope is not None:
            raise StateError("a measurement serves once; call memory.measure() again")
        self._scope = self._counter.open_scope()
        return self

    @uninterrupted
    def __exit__(self, *exception: object) -> None:
        self._started().stop()

    def _started(self) -> _PeakScope:
        if self._scope is None:
            raise StateError("a measurement starts with its `with` block")
        return self._scope

    @property
    def peak(self) -> int:
        return self._started().peak

    @property
    def delta(self) -> int:
        return self._started().delta

    def as_dict(self) -> dict[str, int]:
        return {"peak": self.peak, "delta": self.delta}

    def __repr__(self) -> str:
        if self._scope is None:
            return "<Measurement, not started>"
        return f"<Measurement: peak {format_size(self.peak)}, delta {format_size(self.delta)}>"


@attrs.frozen(repr=False)
class _TorchCounter:
    backend: Backend
    index: int
    stat: str

    @property
    def current(self) -> int:
        return self.backend._torch_stat(self.index, self.stat, False)

    @property
    def peak(self) -> int:
        return self.backend._torch_stat(self.index, self.stat, True)

    def open_scope(self) -> _TorchPeakScope:
        return _TorchPeakScope(self)

    def __repr__(self) -> str:
        return f"<Counter of torch_{self.stat}: {format_size(self.current)} now>"


_scopes_lock = ProcessLock()
_torch_scopes: LiveObjects[_TorchPeakScope] = LiveObjects()


class _TorchPeakScope:
    """torch has one peak per device. Before a scope resets it, the open ones take note of it."""

    def __init__(self, counter: _TorchCounter) -> None:
        self._counter = counter
        self._end: int | None = None
        with _scopes_lock():
            _ = counter.peak  # raises where torch keeps none
            for other in _torch_scopes:
                other._note_peak()
            counter.backend._reset_torch_peaks(counter.index)
            self._start = self._high = counter.current
            _torch_scopes.add(self)

    def _note_peak(self) -> None:
        if self._end is None:
            self._high = max(self._high, self._counter.peak)

    def stop(self) -> None:
        with _scopes_lock():
            self._note_peak()
            self._end = self._counter.current
            _torch_scopes.discard(self)

    @property
    def peak(self) -> int:
        self._note_peak()
        return self._high - self._start

    @property
    def delta(self) -> int:
        return (self._counter.current if self._end is None else self._end) - self._start
