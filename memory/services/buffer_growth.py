"""How a Buffer with no `max_nbytes` grows or shrinks, at the least cost that its holders allow."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs

from memory._native.handles import Allocation
from memory._native.leases import Lease
from memory._native.pool import Pool
from memory.allocators.arenas import Arenas
from memory.allocators.facade import Facade
from memory.interface.table import utils
from memory.services.tags import tagged


@attrs.frozen
class Growth:
    arenas: Arenas
    facade: Facade
    standard_alloc: Callable[..., Allocation]

    def grow_buffer(
        self, buffer: Allocation, nbytes: int, tag: str | None, move: Callable[[], None]
    ) -> None:
        """`move` takes a new block, and drops the old."""
        arena = self.arenas.get(buffer.place)
        pool: Pool | None = buffer._lease().source.growing_pool(buffer._lease())
        if pool is None or pool.ledger is not arena.ledger:
            return move()  # another process holds it, or it is from an earlier table
        if not buffer._is_only_holder():
            if nbytes < buffer._lease().nbytes and self._may_resize(buffer._lease()):
                with tagged(tag):
                    pool.shrink(buffer, nbytes)
            return move()  # the old block lives on, so it counts beside the new

        # No variable here or below keeps the lease: in a traceback it would count as a holder, and
        # spoil a second try from the `except` block.
        admitted = functools.partial(pool.admits, nbytes, buffer)
        with tagged(tag):
            if nbytes > buffer._lease().nbytes and not admitted():
                self.facade.insist(arena, nbytes, buffer._lease().stream, admitted, replaced=buffer)
            if nbytes and self._may_resize(buffer._lease()) and pool.resize(buffer, nbytes):
                return
        # The limits weigh the new block in place of the old, which is about to go.
        try:
            pool.set_counted(buffer, False)
            move()
        except BaseException:
            pool.set_counted(buffer, True)
            raise

    def _may_resize(self, lease: Lease) -> bool:
        """Not behind the back of a user's allocator or slot, nor under another stream's work."""
        if utils.alloc is not self.standard_alloc or self.facade.is_supplied(lease.source.place):
            return False
        return all(each.can_wait() and each.record_event().query() for each in lease.streams or ())
