"""The strategy `direct`: a segment for each block, and no cache."""

from __future__ import annotations

from memory._native.handles import Allocation
from memory.allocators.strategy import Strategy, made_current
from memory.allocators.stream_pools import PlaceParts, StreamPools
from memory.interface.options import Settings
from memory.interface.streams import Stream


class DirectStrategy(Strategy):
    name = "direct"

    def __init__(self, parts: PlaceParts, settings: Settings) -> None:
        super().__init__(parts, settings)
        self.pools = StreamPools(parts, lambda stream: self._page_source(stream, cached=False))

    def allocate(self, nbytes: int, stream: Stream | None) -> Allocation | None:
        self._refuse_capture(stream)
        self._wait_for_exported(pool := self.pools.get(stream))
        with made_current(stream):
            return pool.take_or_grow(nbytes, stream)
