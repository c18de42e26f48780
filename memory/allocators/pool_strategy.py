"""The strategy `pool`: our own cache, with a pool for each stream."""

from __future__ import annotations

import functools

from memory._native.handles import Allocation
from memory._native.pages import BackendPages, Pages
from memory._native.pool import Pool
from memory.allocators.paged_segments import PagedSupplier, pool_page_size
from memory.allocators.strategy import Strategy, made_current
from memory.allocators.stream_pools import PlaceParts, StreamPools
from memory.backends import pending
from memory.interface.options import Settings
from memory.interface.streams import Stream, is_external

_ALL = 2**64 - 1


class PoolStrategy(Strategy):
    name = "pool"
    can_debug = True

    def __init__(self, parts: PlaceParts, settings: Settings) -> None:
        super().__init__(parts, settings)
        self.pools = StreamPools(
            parts,
            self._pages_for,
            caches=True,
            debug=settings.debug,
            waits_for_own_stream=settings.debug,  # which paints a block at its free
        )

    def _pages_for(self, stream: Stream | None) -> Pages:
        """An external stream may be gone by the time that its pages would need a fence."""
        if (native := self.backend._page_source(True)) is not None:
            return native
        if not (self.place.is_host or is_external(stream)) and self._page_size:
            return BackendPages(PagedSupplier(self.place, self.backend), self._page_size)
        return self._page_source(stream, cached=True)

    @functools.cached_property
    def _page_size(self) -> int:
        return pool_page_size(self.place, self.backend)

    def allocate(self, nbytes: int, stream: Stream | None) -> Allocation | None:
        self._refuse_capture(stream)
        pool = self.pools.get(stream)
        block = pool.take(nbytes, stream)
        if block is None and pending.poll_thoroughly():  # which is cheaper than growing
            block = pool.take(nbytes, stream)
        if block is None and self._wait_for_exported(pool):
            block = pool.take(nbytes, stream)
        if block is None and pool.admits(nbytes):
            block = self._take_from_others(pool, nbytes, stream)
            if block is None:
                with made_current(stream):
                    block = pool.take_or_grow(nbytes, stream)
        return block

    def _take_from_others(
        self, pool: Pool, nbytes: int, stream: Stream | None
    ) -> Allocation | None:
        """A free segment that another stream has finished with. Failing that, such segments make
        way for the new one. A busy stream keeps its own, as it would only have to make them again.
        """
        others = [each for each in self._pools_within_reach(stream) if each[1] is not pool]
        if pool.is_fenced:  # its own idle pages make way too, as it grows
            _put_fence(stream, pool)
        for owner, other in others:
            _put_fence(owner, other)
            if not pool.has_pages and (block := pool.take_from_other(other, nbytes, stream)):
                return block
        surplus = pool.surplus(nbytes) if others else 0
        for _, other in others:
            surplus = max(surplus - other.purge(surplus, safe_only=True), 0)
        return None

    def _pools_within_reach(self, stream: Stream | None) -> list[tuple[Stream | None, Pool]]:
        """An external stream shares nothing, since it may be gone when it has to be waited for."""
        return [
            (owner, pool)
            for owner, pool in self.pools.items()
            if owner is stream or not (is_external(owner) or is_external(stream))
        ]

    def take_gap(self, nbytes: int, stream: Stream | None) -> Allocation | None:
        for owner, pool in self._pools_within_reach(stream):
            if (
                pool.is_fenced
                and owner is not None
                and owner is not stream
                and not owner.can_wait()
            ):
                continue  # the borrower would stand still with it
            if (block := pool.take_gap(nbytes, stream, owner is not stream)) is not None:
                if stream is not None and owner is not None:
                    stream.wait_stream(owner)
                return block
        return None

    def purge(self, nbytes: int | None = None) -> None:
        for owner, pool in self.pools.items():
            if pool.is_fenced and nbytes != 0:
                _put_fence(owner, pool)
            done = pool.purge(nbytes)
            nbytes = None if nbytes is None else max(nbytes - done, 0)
            if pool.is_fenced and nbytes != 0:  # the rest goes once its stream has passed it
                _put_fence(owner, pool, _ALL if nbytes is None else nbytes)

    def cache_of(self, stream: Stream | None) -> Pool | None:
        return self.pools.get(stream)

    def activate(self) -> None:
        if (pool := self.host_pool()) is not None and pool.is_native:
            pool.start_purger(self.settings.idle_seconds)

    def abandon(self) -> None:
        for _, pool in self.pools.items():
            pool.abandon()

    def close(self) -> None:
        self.pools.close()


def _put_fence(stream: Stream | None, pool: Pool, then_purge: int = 0) -> None:
    if stream is not None and (fence := pool.fence(then_purge)) is not None:
        pending.hold(stream, fence, pool.place if then_purge else None)
