"""Keeps tensors and arrays on a pool under an operator's limit, whatever the program does.

`uninstall()` leaves them on the table's pool. Where the table has none, as after `shutdown()`, they
go on one of the guard's own, which only the job counts.
"""

from __future__ import annotations

from memory._native.pool import Pool
from memory.allocators.arena import Arena
from memory.allocators.facade import standard_facade
from memory.backends.host import CpuBackend
from memory.hooks import installation
from memory.interface.options import Options, Settings
from memory.interface.place import CPU
from memory.interface.table import utils


class Guard:
    def __init__(self) -> None:
        self._packages: set[str] = set()
        self._own: Arena | None = None
        installation.observers.append(lambda installed: self._keep())
        utils.watch(self._keep, "install")

    def add(self, package: str) -> None:
        installation.register(package)
        self._packages.add(package)
        self._keep()

    def _keep(self) -> None:
        if self._packages:
            installation.route(self._pool(), self._packages)

    def _pool(self) -> Pool | None:
        facade = standard_facade()
        if facade and (pool := facade.arenas.get(CPU).strategy.host_pool()):
            if self._own is not None:
                self._own.strategy.close()
                self._own = None
            return pool
        if self._own is None:
            settings = Settings(strategy="pool", idle_seconds=Options().idle_seconds)
            self._own = Arena(CPU, CpuBackend(), settings)
        return self._own.strategy.host_pool()
