"""The stat slots: our counters, torch's, and scopes over either."""

from __future__ import annotations

from typing import Any

import attrs

from memory._errors import InvalidValueError, UnsupportedError
from memory._native.ledger import last_refusal
from memory._native.router import Routes
from memory._native.signals import Ignoring
from memory.allocators.arena import Arena
from memory.allocators.arenas import Arenas
from memory.backends.torch_cache import TorchCache
from memory.interface.place import CPU, Place, PlaceLike
from memory.interface.records import Refusal, Stats, TagStats, Usage
from memory.interface.sizes import format_size
from memory.services.headroom import headroom
from memory.services.measuring import Measurable, Measurement, PeakScope, SharedPeakScope

STATS = ("allocated", "reserved", "torch_allocated", "torch_reserved")


class Counters:
    def __init__(self, arenas: Arenas) -> None:
        self._arenas = arenas
        self.routes = Routes()  # read by the native router

    def _up_to_date(self, place: PlaceLike) -> Arena:
        arena = self._arenas.get(place)
        arena.strategy.collect()
        return arena

    def counter(self, stat: str, place: PlaceLike) -> Measurable:
        name = stat.lower() if isinstance(stat, str) else None
        if name is None or name not in STATS:
            raise InvalidValueError(f"stat must be one of {', '.join(STATS)}, got {stat!r}")
        arena, figure = self._up_to_date(place), name.removeprefix("torch_")
        if figure != name and arena.torch_cache:
            return _TorchCounter(arena.torch_cache, arena.index, figure)
        # On a device that the CPU can reach, all tensors are on our blocks.
        if figure != name and (arena.host or not arena.backend.host_visible):
            hint = (
                f"; after memory.install(), {figure!r} covers tensors" if arena.place is CPU else ""
            )
            raise UnsupportedError(f"torch keeps no {stat!r} for {arena.place}{hint}")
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
        return headroom(self._arenas, self._up_to_date(place))

    def stats(self, place: PlaceLike) -> Stats:
        arena = self._up_to_date(place)
        more: dict[str, Any] = {"rss": arena.host.resident_bytes() if arena.host else None}
        for stat in ("torch_allocated", "torch_reserved"):
            with Ignoring(UnsupportedError):
                more[stat] = self.counter(stat, arena.place).current
        return Stats(place=arena.place, **arena.ledger.totals(), **more)

    def tag_stats(self, place: PlaceLike) -> dict[str, TagStats]:
        rows = sorted(self._up_to_date(place).ledger.tags(), key=lambda row: -row[1])
        return {row[0]: TagStats(*row[1:]) for row in rows}


def last_oom() -> Refusal | None:
    if (fields := last_refusal()) is None:
        return None
    return Refusal(place=Place.of(fields.pop("place")), **fields)


@attrs.frozen(repr=False)
class _TorchCounter:
    cache: TorchCache
    index: int
    stat: str

    @property
    def current(self) -> int:
        return self.cache.stat(self.index, self.stat, False)

    @property
    def peak(self) -> int:
        return self.cache.stat(self.index, self.stat, True)

    def open_scope(self) -> PeakScope:
        return SharedPeakScope(self, lambda: self.cache.reset_peaks(self.index))

    def __repr__(self) -> str:
        return f"<Counter of torch_{self.stat}: {format_size(self.current)} now>"
