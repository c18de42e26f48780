"""The strategy `pool` on `shared` and `disk`, whose blocks other processes may hold last."""

from __future__ import annotations

import errno
import os

from memory._errors import BackendError
from memory._native.handles import Allocation
from memory._native.shared import SharedPool, collect_shared
from memory.allocators.pool_strategy import PoolStrategy
from memory.allocators.stream_pools import PlaceParts
from memory.interface.options import Settings
from memory.interface.streams import Stream
from memory.shared import queued_handles

_NO_ROOM = (0, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EINVAL, errno.EOVERFLOW)


class SharedStrategy(PoolStrategy):
    frees_elsewhere = True

    def __init__(self, parts: PlaceParts, settings: Settings) -> None:
        super().__init__(parts, settings)
        self.shared_pool = SharedPool(self.adopting.get(None), self.pools.get(None))
        self.shared_pool.set_idle_seconds(settings.idle_seconds)
        self.shared_pool.before_free = queued_handles.keep_if_queued

    def allocate(self, nbytes: int, stream: Stream | None) -> Allocation | None:
        queued_handles.let_go()
        block = self.shared_pool.take(nbytes)
        if block is None and (failure := self.shared_pool.take_failure()) not in _NO_ROOM:
            raise BackendError(
                f"{self.place} could not open its file: {os.strerror(failure)}. It needs "
                f"{self._needs()}, with /proc mounted, and one free file descriptor"
            )
        return block

    def _needs(self) -> str:
        return "Linux"

    def take_gap(self, nbytes: int, stream: Stream | None) -> Allocation | None:
        return self.shared_pool.take_gap(nbytes)

    def cache_of(self, stream: Stream | None) -> None:
        """A block that came straight from the pool would have no record of its holders."""

    def collect(self) -> None:
        queued_handles.let_go()
        collect_shared()

    def abandon(self) -> None:
        """The fork itself has done that."""
