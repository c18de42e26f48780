"""The address range of a Buffer with `max_nbytes`: it grows in place, sleeps and wakes."""

from __future__ import annotations

from contextlib import AbstractContextManager

import attrs

from memory._errors import UnsupportedError, out_of_memory
from memory._native.handles import Allocation
from memory._native.leases import Lease
from memory._native.operands import operand
from memory.allocators.arena import Arena
from memory.allocators.arenas import Arenas
from memory.allocators.facade import Facade
from memory.allocators.segments import refuse_capture
from memory.backends import pending
from memory.backends.adoption import Adopted
from memory.backends.devices import all_streams
from memory.backends.ordering import make_for_stream
from memory.backends.torch_tensors import means_no_room
from memory.interface.backend import AddressRange
from memory.interface.place import CPU, PlaceLike
from memory.interface.streams import StreamLike
from memory.services.copying import Copies
from memory.services.tags import tagged


@attrs.frozen
class Reservations:
    arenas: Arenas
    facade: Facade
    copies: Copies

    def reserve_buffer(
        self, place: PlaceLike, max_nbytes: int, stream: StreamLike | None, tag: str | None
    ) -> tuple[Allocation, Reservation]:
        arena = self.arenas.get(place)
        wanted = self.facade.checked_stream(arena, stream)
        own = self.facade.own_stream(arena, wanted)

        def reserve() -> AddressRange | None:
            try:
                return arena.backend.reserve_range(arena.index, max_nbytes)
            except MemoryError:
                return None

        tags = tagged(tag)
        addresses = reserve() or self.facade.make_room_for(arena, max_nbytes, reserve)
        if addresses is None:
            raise out_of_memory(
                f"{arena.place} out of address space: the system refused to reserve max_nbytes="
                f"{max_nbytes}. Ask for less, or raise the process's limit (ulimit -v).",
                "device",
            )
        pool = arena.reserving.get(own)
        block = pool.adopt(Adopted(addresses, addresses.address), addresses.address, 0, own)
        assert block is not None  # no limit refuses 0 bytes
        if own is None and wanted is not None:
            make_for_stream(block._lease(), wanted)
        return block, Reservation(self, arena, tags)


class Reservation:
    """Each method is given the Buffer, so that this holds none of its memory."""

    def __init__(
        self, services: Reservations, arena: Arena, tags: AbstractContextManager[object]
    ) -> None:
        self._facade, self._copies = services.facade, services.copies
        self._arena, self._tags = arena, tags
        self._parked: Allocation | None = None  # a sleeping Buffer's contents

    def grow(self, buffer: Allocation, nbytes: int) -> None:
        lease = buffer._lease()
        refuse_capture(self._arena.place, self._arena.backend, "grow or wake a Buffer")

        waking = lease.asleep

        def attempt() -> bool:
            if not waking:
                buffer._check_awake()  # a reclaimer may have put it to sleep
            return self._commit(buffer, nbytes)

        with self._tags:
            if not attempt():
                self._facade.insist(self._arena, nbytes, lease.stream, attempt, replaced=buffer)

    def _commit(self, buffer: Allocation, nbytes: int) -> bool:
        lease = buffer._lease()
        addresses: AddressRange = lease.owner.handle
        pool, before, done = self._arena.reserving.get(lease.stream), addresses.committed, False
        if nbytes and not pool.admits(nbytes, buffer):
            return False
        if nbytes > before:
            pending.poll()
            self._arena.strategy.purge(pool.surplus(nbytes - before))
        try:
            addresses.commit(nbytes)
            done = pool.extend(lease, addresses.committed, nbytes)
        except Exception as error:
            if not means_no_room(error):
                raise
        finally:
            if not done:
                addresses.decommit(before)
        return done

    def sleep(self, buffer: Allocation, keep: bool) -> None:
        lease, backend = buffer._lease(), self._arena.backend
        if keep and buffer.place.is_host:
            raise UnsupportedError(
                f"sleep(keep=True) parks a device's contents on the host, and this Buffer is on "
                f"{buffer.place} already; pass keep=False to give its pages back"
            )
        if not lease.asleep:
            refuse_capture(self._arena.place, backend, "put a Buffer to sleep")
            self._wait_for_streams(lease)
            if keep:
                self._park(buffer)
            self._drop_pages(lease)
        if not keep:
            self._parked = None
            buffer._note_overwritten()

    def _park(self, buffer: Allocation) -> None:
        lease = buffer._lease()
        with self._tags:
            parked = self._facade.alloc(CPU, lease.nbytes, None)
        contents = operand(buffer._whole(), "src")
        try:
            lease.set_asleep(True)  # first, or another thread's write could come after the copy
            self._copies.route(operand(parked, "dst"), contents, None)
        except BaseException:
            lease.set_asleep(False)
            raise
        self._parked = parked

    def wake(self, buffer: Allocation) -> None:
        lease = buffer._lease()
        if not lease.asleep:
            return
        try:
            self.grow(buffer, lease.nbytes)
            lease.set_asleep(False)
            if self._parked is not None:
                self._copy(buffer._whole(), self._parked)
        except BaseException:
            try:
                if not lease.asleep:
                    self._wait_for_streams(lease)  # part of the copy may be queued
            finally:
                self._drop_pages(lease)
            raise
        self._parked = None

    def _wait_for_streams(self, lease: Lease) -> None:
        backend, index = self._arena.backend, self._arena.index
        current, unseen = backend.current_stream(index), all_streams(backend, index)
        for stream in dict.fromkeys([lease.stream, current, *(lease.streams or ()), unseen]):
            if stream is not None:
                stream.synchronize()

    def _drop_pages(self, lease: Lease) -> None:
        lease.set_asleep(True)
        lease.owner.handle.decommit(0)
        self._arena.reserving.get(lease.stream).disown(lease)

    def _copy(self, dst: object, src: object) -> None:
        """Not through the slot: to autograd, bytes that come back unchanged were not written."""
        self._copies.route(operand(dst, "dst"), operand(src, "src"), None)
