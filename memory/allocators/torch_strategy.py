"""The strategy `torch`: blocks from torch's own caching allocator, which we only count."""

from __future__ import annotations

from memory._native.handles import Allocation
from memory._native.pool import Pool, Untracked
from memory._native.tensors import has_shim
from memory.allocators.strategy import Strategy, made_current
from memory.allocators.stream_pools import PlaceParts
from memory.backends.adoption import adopt_tensor
from memory.backends.devices import torch_cache
from memory.backends.torch_tensors import means_no_room, torch_bytes
from memory.interface.options import Settings
from memory.interface.streams import Stream


class TorchStrategy(Strategy):
    name = "torch"
    adopts_in_stream_order = works_in_capture = True

    def __init__(self, parts: PlaceParts, settings: Settings) -> None:
        super().__init__(parts, settings)
        self._native_pools: dict[Stream, Pool | None] = {}

    def allocate(self, nbytes: int, stream: Stream | None) -> Allocation | None:
        try:
            if (pool := self.cache_of(stream)) is not None:
                return pool.take_or_grow(nbytes, stream)
            return self._adopt_tensor(nbytes, stream)
        except Exception as error:
            if not means_no_room(error):
                raise
            return None

    def _adopt_tensor(self, nbytes: int, stream: Stream | None) -> Allocation | None:
        pool = self.adopting.get(stream)
        if not pool.admits(nbytes):
            return None
        with made_current(stream), Untracked():
            tensor = torch_bytes(self.backend.torch_device(self.index), nbytes)
        # Where torch would not keep a freed block from a recorded stream, we have to.
        torch_orders = self._torch_records_streams()
        return adopt_tensor(pool, tensor, stream, torch_orders)

    def _torch_records_streams(self) -> bool:
        cache = torch_cache(self.backend)
        return cache.records_streams() if cache else not self.backend.host_visible

    def cache_of(self, stream: Stream | None) -> Pool | None:
        """A pool that calls torch's allocator through the shim."""
        if stream is None or not self.backend._torch or self.backend._torch.c10_device_type < 0:
            return None
        if stream not in self._native_pools:
            pool = None
            if self._torch_records_streams() and has_shim():
                pool = self.adopting.get(stream)
                pool.draw_on_torch()
            self._native_pools[stream] = pool
        return self._native_pools[stream]
