"""Opens an arena per place, with the options that apply to it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from memory._errors import CorruptionError, InvalidValueError, StateError
from memory.allocators.arena import STRATEGIES, Arena
from memory.backends.devices import Devices, torch_cache
from memory.backends.host import as_host
from memory.interface.options import Options, Settings, setting_for
from memory.interface.place import CPU, Place, PlaceLike
from memory.interface.signals import LiveObjects
from memory.interface.sizes import Size
from memory.interface.threads import ProcessLock

_all: LiveObjects[Arenas] = LiveObjects()


class Arenas:
    def __init__(self, options: Options, devices: Devices) -> None:
        self.options = options
        self.devices = devices
        self.lock = ProcessLock()  # guards changes to `options` and `_arenas`
        self._arenas: dict[Place, Arena] = {}
        self.on_open: Callable[[Arena], None] = lambda arena: None  # before its first request
        self._validate(options)
        _all.add(self)

    def get(self, place: PlaceLike) -> Arena:
        resolved = self.devices.resolve(place)
        if resolved not in self._arenas:
            backend = self.devices.backend(resolved.kind)
            with self.lock():
                if resolved not in self._arenas:
                    settings = self._settings(self.options, resolved)
                    self.on_open(arena := Arena(resolved, backend, settings))
                    # Starting a driver for a limit in percent may have opened it meanwhile.
                    self._arenas.setdefault(resolved, arena)
        return self._arenas[resolved]

    def opened(self) -> list[Arena]:
        return list(self._arenas.copy().values())

    def _settings(self, options: Options, place: Place) -> Settings:
        backend = self.devices.backend(place.kind)
        strategy = setting_for(options.strategy, place) or backend.strategies[0]
        if strategy not in backend.strategies:
            if place in options.strategy or Place(place.kind) in options.strategy:
                able = " or ".join(backend.strategies)
                raise InvalidValueError(f"the strategy of {place} must be {able}, got {strategy!r}")
            strategy = backend.strategies[0]  # one named for all places holds where it can
        if cache := torch_cache(backend):
            strategy = cache.usable_strategy(strategy)
        debug = options.debug and backend.host_visible
        if debug and not STRATEGIES[strategy].can_debug:
            raise InvalidValueError(f"debug needs the strategy 'pool' on {place}, got {strategy!r}")
        host = as_host(backend)
        more = {name: getattr(options, name) for name in (host.options if host else ())}
        limit = setting_for(options.limit, place)
        return Settings(strategy=strategy, limit=limit, debug=debug, **more)

    def _validate(self, options: Options) -> None:
        """Refuses early what it can without loading torch."""
        for place in (CPU, *options.strategy):
            if place is not None and (place.is_host or self.devices.is_open(place.kind)):
                self._settings(options, place)

    def configure(self, given: Mapping[str, Any], even_in_use: bool = False) -> None:
        """Apply all of these options, or none. `even_in_use` is for when the use may be ours."""
        with self.lock():
            options = self.options.updated(given)
            self._validate(options)
            new_sims = options.sim_devices != self.options.sim_devices
            changed: dict[Arena, Settings | None] = {}  # None: its device is replaced
            for arena in self.opened():
                if new_sims and arena.backend is self.devices.simulated:
                    changed[arena] = None
                elif (settings := self._settings(options, arena.place)) != arena.settings:
                    changed[arena] = settings
            for arena, wanted in changed.items():
                if arena.in_use and not (even_in_use and wanted is not None):
                    raise StateError(
                        f"{arena.place} is already in use, so init() cannot apply {dict(given)} to "
                        "it; call init() earlier, or memory.shutdown() first"
                    )
            self.options = options
            if new_sims:
                self.devices.set_sim_devices(options.sim_devices)
            for arena, wanted in changed.items():
                if wanted is None:
                    del self._arenas[arena.place]
                else:
                    arena.configure(wanted)

    def set_limit(self, place: PlaceLike, limit: Size | None) -> None:
        arena = self.get(place)
        with self.lock():
            arena.set_limit(limit)
            # So that a later init(limit=...) is weighed against this one.
            self.options = self.options.updated({"limit": {arena.place: limit}})
            arena.settings = self._settings(self.options, arena.place)

    def get_limit(self, place: PlaceLike) -> int | None:
        return self.get(place).ledger.totals()["limit"]

    def faults(self) -> list[str]:
        return [fault for arena in self.opened() for fault in arena.ledger.faults()]

    def check(self) -> None:
        if not self.options.debug:
            raise StateError("check() needs memory.init(debug=True), or DEVICE_MEMORY_DEBUG=1")
        if faults := self.faults():
            raise CorruptionError("\n".join(faults))

    def close(self) -> None:
        for arena in self.opened():
            arena.close()


def _after_fork() -> None:
    for arenas in _all:
        for arena in arenas.opened():
            arena.leave_cache_to_parent()


os.register_at_fork(after_in_child=_after_fork)
