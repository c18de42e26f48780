"""The shared place: host memory that other processes can hold."""

from __future__ import annotations

from typing import NoReturn

import attrs

from memory._native.shared import SharedPages
from memory.backends.host import HostBackend
from memory.interface.records import DeviceInfo
from memory.shared.shared_strategy import SharedStrategy


class SharedBackend(HostBackend):
    """Its pool draws on an anonymous file natively, and there is no other way to its memory."""

    kind = "shared"
    strategies = ("pool",)
    options: tuple[str, ...] = ("idle_seconds",)
    own_strategy = SharedStrategy
    shares_pages_with_children = is_shared = True

    def info(self, index: int) -> DeviceInfo:
        return attrs.evolve(super().info(index), name="Host memory shared between processes")

    def allocate(self, index: int, nbytes: int) -> NoReturn:
        raise self._unsupported("memory outside its pool")

    def free(self, index: int, handle: object, nbytes: int) -> NoReturn:
        raise self._unsupported("memory outside its pool")

    def _page_source(self, cached: bool) -> SharedPages:
        return SharedPages()
