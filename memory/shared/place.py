"""The shared place: host memory that other processes can hold."""

from __future__ import annotations

from typing import NoReturn

import attrs

from memory._native.pool import SharedPages
from memory.backends.host import HostBackend
from memory.interface.records import DeviceInfo


class SharedBackend(HostBackend):
    """Its pool draws on an anonymous file natively, and there is no other way to its memory."""

    kind = "shared"
    strategies = ("pool",)
    _host_options = ("idle_seconds",)
    _shares_pages_with_children = _in_shared_memory = True

    def info(self, index: int) -> DeviceInfo:
        return attrs.evolve(super().info(index), name="Host memory shared between processes")

    def allocate(self, index: int, nbytes: int) -> NoReturn:
        raise self._unsupported("memory outside its pool")

    def free(self, index: int, handle: object, nbytes: int) -> NoReturn:
        raise self._unsupported("memory outside its pool")

    def _usable_strategy(self, wanted: str) -> str:
        return "shared pool"

    def _native_page_source(self, index: int, cached: bool) -> SharedPages:
        return SharedPages()
