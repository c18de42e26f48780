"""Whole segments from any Backend: the Python side of that page source."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections import deque
from typing import Any

from memory._errors import UnsupportedError
from memory._native.signals import Ignoring, is_interrupt
from memory.backends import pending
from memory.backends.adoption import made_up_address
from memory.backends.host import as_host
from memory.backends.torch_tensors import means_no_room
from memory.interface.backend import Backend
from memory.interface.place import Place
from memory.interface.signals import destructor
from memory.interface.streams import Stream, is_external

# Segments whose `free` would block, as (unfreed, handle, nbytes, ticket). They wait here, whatever
# becomes of their table, for a release, or for growth once they are this many bytes.
_postponed: deque[tuple[UnfreedSegments, Any, int, object]] = deque()
_MOST_POSTPONED = 64 << 20


class UnfreedSegments:
    """Those that a back end failed to free. Each counts as reserved while its ticket lives."""

    def __init__(self, place: Place, backend: Backend) -> None:
        self.place, self.backend = place, backend
        self._waiting: list[tuple[Any, int, object]] = []

    def free_or_keep(self, handle: Any, nbytes: int, ticket: object) -> Exception | None:
        try:
            self.backend.free(self.place.index or 0, handle, nbytes)
        except Exception as error:
            if is_interrupt(error):  # it may have freed it, so it must not be asked again
                raise
            self._waiting.append((handle, nbytes, ticket))
            return error
        return None

    def free_or_warn(self, handle: Any, nbytes: int, ticket: object) -> None:
        if error := self.free_or_keep(handle, nbytes, ticket):
            warnings.warn(
                f"{self.place} failed to free {nbytes} bytes, and release() will try again: "
                f"{error.with_traceback(None)!r}",
                RuntimeWarning,
                stacklevel=1,
            )

    def free_postponed(self, least: int = 0) -> None:
        """Those of this place, if they come to `least` bytes."""
        found = [entry for entry in _postponed.copy() if entry[0].place is self.place]
        if not found or sum(entry[2] for entry in found) < least or self.backend.capturing():
            return
        for entry in found:
            with Ignoring(ValueError):  # another thread took it
                _postponed.remove(entry)
                entry[0].free_or_warn(*entry[1:])

    def try_again(self) -> None:
        with Ignoring(IndexError):  # another thread took the last
            for _ in range(len(self._waiting)):
                self.free_or_keep(*self._waiting.pop(0))


class Segment:
    """One call to a back end's `allocate`, undone when this object dies."""

    __slots__ = ("_unfreed", "address", "handle", "nbytes", "ticket")

    def __init__(self, unfreed: UnfreedSegments, nbytes: int) -> None:
        backend = unfreed.backend
        self._unfreed, self.nbytes = unfreed, nbytes
        self.ticket: object = None
        self.handle = backend.allocate(unfreed.place.index or 0, nbytes)
        self.address = backend.address(self.handle) if backend.addressable else made_up_address()

    @destructor
    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if finalizing() or not hasattr(self, "handle"):  # allocate() raised, or this is a restart
            return
        unfreed, host = self._unfreed, as_host(self._unfreed.backend)
        must_wait = host and host.free_waits_for_devices(self.handle)
        handle, ticket, self.ticket = self.handle, self.ticket, None
        del self.handle
        if must_wait:
            _postponed.append((unfreed, handle, self.nbytes, ticket))
        else:
            unfreed.free_or_warn(handle, self.nbytes, ticket)


class SegmentSupplier:
    """Feeds one pool, which calls `reserve` with its stream current."""

    def __init__(self, unfreed: UnfreedSegments, stream: Stream | None) -> None:
        self._unfreed = unfreed
        # An external stream is torch's, which keeps a freed segment in that stream's order itself.
        self._stream = None if stream is None or is_external(stream) else weakref.ref(stream)

    def reserve(self, least: int, wanted: int) -> Segment | None:
        refuse_capture(self._unfreed.place, self._unfreed.backend, "grow")
        self._unfreed.free_postponed(_MOST_POSTPONED)
        for nbytes in dict.fromkeys((wanted, least)):
            try:
                return Segment(self._unfreed, nbytes)
            except Exception as error:
                if not means_no_room(error):
                    raise
        return None

    def release(self, segment: Segment, ticket: object) -> None:
        segment.ticket = ticket
        # A stream that has gone had no work left: see ReusePolicy.keeps_stream.
        if self._stream is not None and (stream := self._stream()) is not None:
            pending.hold(stream, segment, self._unfreed.place)


def refuse_capture(place: Place, backend: Backend, what: str) -> None:
    if backend.capturing():
        raise UnsupportedError(f"{place} cannot {what} during graph capture; do that beforehand")
