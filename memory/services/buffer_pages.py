"""The pages of a Buffer that has addresses of its own: taking them, and giving them back."""

from __future__ import annotations

import weakref

from memory._native.handles import Allocation
from memory._native.leases import Lease
from memory._native.paging import PagedRange
from memory.allocators.arena import Arena
from memory.allocators.facade import Facade
from memory.allocators.segments import refuse_capture
from memory.backends import pending
from memory.backends.adoption import made_up_address
from memory.backends.ordering import order_behind
from memory.backends.torch_tensors import means_no_room
from memory.interface.backend import AddressRange
from memory.interface.streams import Stream, is_external
from memory.interface.threads import open_tags, reclaiming, with_value

Runs = list[tuple[int, int]]  # offsets and lengths


class BufferPages(PagedRange):
    """It lives as long as the block, which tensors can keep after its Buffer has gone."""

    def __init__(self, facade: Facade, arena: Arena, addresses: AddressRange, nbytes: int) -> None:
        address = addresses.address if arena.backend.addressable else made_up_address()
        super().__init__(addresses, address, nbytes)
        self.facade, self.arena, self.tags = facade, arena, open_tags.get()
        self._buffer: weakref.ref[Allocation] | None = None

    def attach(self, buffer: Allocation) -> None:
        self._buffer = weakref.ref(buffer)

    @property
    def is_attached(self) -> bool:
        """Until then its Buffer is being made, perhaps on another thread."""
        return self._buffer is not None

    @property
    def lease(self) -> Lease:
        return self.block()._lease()

    def bytes_in_use(self) -> int:
        """Up to the end of its Buffer's `nbytes`, and of its live exports."""
        buffer = self._buffer and self._buffer()
        return max(self.block()._exported_end(), buffer._size_if_live() if buffer else 0)

    def grow(self, nbytes: int) -> None:
        self.take([] if self.lease.sparse else [(0, nbytes)], nbytes)

    def shrink_to_fit(self) -> None:
        nbytes = self.bytes_in_use()
        self.refuse_capture("shrink a Buffer")
        self.set_capacity(nbytes)
        self.decommit_from(nbytes)

    def take(self, runs: Runs, capacity: int | None = None) -> None:
        if not self.try_commit(runs, capacity):
            self._insist(runs, capacity, True)

    def streams(self) -> list[Stream]:
        """Those that it is known to be used on."""
        lease, arena = self.lease, self.arena
        current = arena.backend.current_stream(arena.index)
        found = dict.fromkeys([lease.stream, current, *(lease.streams or ())])
        return [each for each in found if each is not None]

    def unseen_streams(self) -> list[Stream]:
        return self.arena.backend._unseen_streams(self.arena.index)

    def refuse_capture(self, what: str) -> None:
        refuse_capture(self.arena.place, self.arena.backend, what)

    # PagedRange calls the rest.

    _means_no_room = staticmethod(means_no_room)

    def _insist(self, runs: Runs, capacity: int | None, reclaim: bool) -> None:
        """A sparse Buffer asks for its new pages, and any other for its new size."""
        lease = self.lease
        was_asleep, nbytes = lease.asleep, self.missing(runs)
        replaced = None if lease.sparse else self.block()
        if replaced is not None:
            nbytes += self.committed

        def attempt() -> bool:
            if not was_asleep:
                self.block()._check_awake()  # a reclaimer may have put it to sleep
            return self.try_commit(runs, capacity)

        request = self.arena, nbytes, lease.stream, attempt, None, replaced
        with_value(open_tags, self.tags, reclaiming, reclaim, self.facade.insist, *request)

    def _before_commit(self) -> None:
        self.refuse_capture("grow or wake a Buffer")

    def _make_way(self, nbytes: int) -> None:
        pending.poll()
        self.arena.strategy.purge(nbytes)

    def _follow_leaving(self) -> None:
        """For pages that it takes back before the work that was queued on them is done."""
        current = self.arena.backend.current_stream(self.arena.index)
        for stream in self.streams():
            order_behind(current, stream, None, blocks=False)

    def _keep_for_streams(self, departure: object) -> None:
        self.refuse_capture("give a Buffer's pages back")
        for stream in dict.fromkeys(self.streams() + self.unseen_streams()):
            pending.hold(stream, departure, self.arena.place)
        for copy in self.lease.queued or ():
            if is_external(copy.stream) and not copy.event.query():  # the stream may be gone
                pending.hold_behind(copy.stream, copy.event, departure, self.arena.place)
