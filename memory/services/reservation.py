"""The slots for Buffers that have addresses of their own: making one, and sleep by tag."""

from __future__ import annotations

import attrs

from memory._errors import InvalidTypeError, InvalidValueError, UnsupportedError, out_of_memory
from memory._native.checks import check_tag_name
from memory._native.handles import Allocation
from memory._native.paging import paged_blocks
from memory._native.tags import is_known_tag
from memory.allocators.arena import Arena
from memory.allocators.facade import Facade
from memory.backends.ordering import make_for_stream
from memory.interface.backend import AddressRange
from memory.interface.place import CPU, Place, PlaceLike
from memory.interface.streams import Event, Stream, StreamLike
from memory.services import sleeping
from memory.services.copying import Copies
from memory.services.tags import tagged


class Reservation(sleeping.Sleeper):
    def sleep(self, keep: bool, to: PlaceLike | None, stream: StreamLike | None) -> Event | None:
        parking = _parking_place(self.facade, keep, to)
        if not self.can_park_on(parking, to):
            raise _nowhere_to_park(f"this Buffer is on {self.arena.place}")
        ours = self.facade.checked_stream(self.arena, stream)
        sleeping.sleep([self], parking, ours)
        return _event(ours)

    def wake(self, stream: StreamLike | None) -> Event | None:
        ours = self.facade.checked_stream(self.arena, stream)
        sleeping.wake([self], ours)
        return _event(ours)

    def can_park_on(self, parking: Place | None, asked: PlaceLike | None) -> bool:
        if parking is None or not self.arena.host:
            return True
        return asked is not None and parking is not self.arena.place


@attrs.frozen
class Reservations:
    facade: Facade
    copies: Copies

    def reserve_buffer(
        self, place: PlaceLike, max_nbytes: int, stream: StreamLike | None, tag: str | None
    ) -> tuple[Allocation, Reservation]:
        arena = self.facade.arenas.get(place)
        wanted = self.facade.checked_stream(arena, stream)
        own = self.facade.own_stream(arena, wanted)
        with tagged(tag):
            addresses = self._addresses(arena, max_nbytes)
            pages = Reservation(self.facade, self.copies, arena, addresses, max_nbytes)
        arena.page_size = pages.page_size
        block = arena.reserving.get(own).adopt(pages, pages.address, 0, own)
        assert block is not None  # no limit refuses 0 bytes
        pages.own(block)
        if own is None and wanted is not None:
            make_for_stream(block._lease(), wanted)
        return block, pages

    def _addresses(self, arena: Arena, nbytes: int) -> AddressRange:
        for is_last_try in (False, True):
            try:
                return arena.backend.reserve_range(arena.index, nbytes)
            except MemoryError:
                if not is_last_try:
                    self.facade.release(arena.place)
        raise out_of_memory(
            f"{arena.place} out of address space: the system refused to reserve max_nbytes="
            f"{nbytes}. Ask for less, or raise the process's limit (ulimit -v).",
            "device",
        )

    def sleep(
        self, tag: str, keep: bool, to: PlaceLike | None, stream: StreamLike | None
    ) -> Event | None:
        parking, found = _parking_place(self.facade, keep, to), _of_tag(tag)
        able = [each for each in found if each.can_park_on(parking, to)]
        if found and not able:
            raise _nowhere_to_park(
                f"the Buffers of tag {tag!r} are on {next(iter(found)).arena.place}"
            )
        ours = self._stream(stream)
        sleeping.sleep(able, parking, ours)
        return _event(ours)

    def wake(self, tag: str, stream: StreamLike | None) -> Event | None:
        ours, found = self._stream(stream), _of_tag(tag)
        sleeping.wake(list(found), ours)
        return _event(ours)

    def _stream(self, stream: StreamLike | None) -> Stream | None:
        return None if stream is None else self.facade.arenas.devices.stream(stream)


def _of_tag(tag: str) -> dict[Reservation, Allocation]:
    """Each with a handle, which keeps another thread from freeing it meanwhile."""
    if not is_known_tag(check_tag_name(tag)):
        raise InvalidValueError(f"nothing has had the tag {tag!r}")
    found = {block._lease().owner: block for block in paged_blocks()}
    return {each: found[each] for each in found if each.is_attached and tag in each.tag_names}


def _parking_place(facade: Facade, keep: bool, to: PlaceLike | None) -> Place | None:
    if not isinstance(keep, bool):
        raise InvalidTypeError(f"keep must be True or False, got {keep!r}")
    if to is None:
        return CPU if keep else None
    if not keep:
        raise InvalidValueError(f"keep=False parks nothing, so it takes no to={to!r}")
    if not Place.of(to).is_host:
        raise InvalidValueError(f"to must be a host place, such as 'cpu' or 'disk', got {to!r}")
    return facade.arenas.devices.resolve(to)


def _nowhere_to_park(where: str) -> UnsupportedError:
    return UnsupportedError(
        f"sleep(keep=True) parks a device's contents on the host, and {where} already; pass "
        "to='disk', or keep=False to give the pages back"
    )


def _event(stream: Stream | None) -> Event | None:
    return None if stream is None else stream.record_event()
