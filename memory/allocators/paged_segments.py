"""Segments with pages, from any Backend that has virtual memory: that page source's Python side."""

from __future__ import annotations

import warnings

import attrs

from memory._errors import UnsupportedError
from memory._native.signals import Ignoring, is_interrupt
from memory.allocators.segments import refuse_capture
from memory.backends.adoption import made_up_address
from memory.backends.torch_tensors import means_no_room
from memory.interface.backend import AddressRange, Backend
from memory.interface.place import Place


def pool_page_size(place: Place, backend: Backend) -> int:
    """0 if its pools have to take whole segments."""
    try:
        return backend._reserve_for_pool(place.index or 0, 1).page_size
    except (UnsupportedError, MemoryError):
        return 0


@attrs.frozen(eq=False)
class _Segment:
    handle: AddressRange
    address: int
    nbytes: int


class PagedSupplier:
    """Feeds one pool, which decommits only pages that its stream has passed."""

    def __init__(self, place: Place, backend: Backend) -> None:
        self._place, self._backend = place, backend
        self._segments: set[_Segment] = set()

    def reserve(self, least: int, wanted: int) -> _Segment | None:
        backend = self._backend
        with Ignoring(Exception):  # more addresses than these would be of no use
            if total := backend.info(self._place.index or 0).total_memory:
                wanted = max(min(wanted, 1 << total.bit_length()), least)
        for nbytes in dict.fromkeys((wanted, least)):
            try:
                handle = backend._reserve_for_pool(self._place.index or 0, nbytes)
            except Exception as error:
                if not means_no_room(error):
                    raise
                continue
            segment = _Segment(
                handle, handle.address if backend.addressable else made_up_address(), nbytes
            )
            self._segments.add(segment)
            return segment
        return None

    def release(self, segment: _Segment, ticket: object) -> None:
        self._segments.discard(segment)

    def _locate(self, address: int) -> tuple[AddressRange, int]:
        found = (
            each for each in self._segments.copy() if 0 <= address - each.address < each.nbytes
        )
        segment = next(found)
        return segment.handle, address - segment.address

    def commit(self, address: int, nbytes: int) -> bool:
        refuse_capture(self._place, self._backend, "grow")
        handle, offset = self._locate(address)
        try:
            handle.commit(offset, nbytes)
        except Exception as error:
            if not means_no_room(error):
                raise
            return False
        return True

    def decommit(self, address: int, nbytes: int) -> bool:
        handle, offset = self._locate(address)
        try:
            handle.decommit(offset, nbytes)
        except Exception as error:
            if is_interrupt(error):
                raise
            warnings.warn(
                f"{self._place} failed to free {nbytes} bytes, and release() will try again: "
                f"{error.with_traceback(None)!r}",
                RuntimeWarning,
                stacklevel=1,
            )
            return False
        return True
