"""Strategy: how a request becomes a block."""

from __future__ import annotations

import abc
import contextlib

from memory._errors import UnsupportedError, out_of_memory
from memory._native.extents import release_moved
from memory._native.handles import Allocation
from memory._native.pages import BackendPages, Pages
from memory._native.pool import Pool
from memory.allocators.segments import SegmentSupplier, UnfreedSegments
from memory.allocators.stream_pools import PlaceParts, StreamPools
from memory.backends import pending
from memory.interface.options import Settings
from memory.interface.sizes import format_size
from memory.interface.streams import Stream, queues_work

_MOST_WAITING = 64 << 20


class Strategy(abc.ABC):
    """One serves each place. `stream` is None on the host places, and None also means no room."""

    name: str
    can_debug = False
    works_in_capture = False
    # Whether memory that it adopts may be let go with work still queued on its own stream.
    adopts_in_stream_order = False
    # Whether other processes can free its blocks, so that its counters lag until `collect`.
    frees_elsewhere = False

    def __init__(self, parts: PlaceParts, settings: Settings) -> None:
        self.parts, self.settings = parts, settings
        self.place, self.backend, self.index = parts.place, parts.backend, parts.place.index or 0
        # These count memory that comes from elsewhere than a page source.
        self.adopting = StreamPools(parts, waits_for_own_stream=not self.adopts_in_stream_order)
        self.unfreed = UnfreedSegments(parts.place, parts.backend)

    @abc.abstractmethod
    def allocate(self, nbytes: int, stream: Stream | None) -> Allocation | None:
        """One try, for 1 byte or more."""

    def take_gap(self, nbytes: int, stream: Stream | None) -> Allocation | None:
        """The last resort: cached memory that `allocate` would not use."""
        return None

    def collect(self) -> None:
        """Take note of what has been let go without a word, as by other processes."""
        release_moved()

    def purge(self, nbytes: int | None = None) -> None:
        """Give back about this much of the cache, by default all."""
        return None

    def cache_of(self, stream: Stream | None) -> Pool | None:
        """The pool that `allocate` tries first, for callers in a hurry; None if there is none."""
        return None

    def host_pool(self) -> Pool | None:
        """The one pool that serves all requests, if there is one. Native code may use it."""
        return self.cache_of(None) if self.place.is_host else None

    def activate(self) -> None:
        """Take up what is process-wide, which another table may have had meanwhile."""
        return None

    def close(self) -> None:
        """Give the cache back, and keep none from now on."""
        return None

    def abandon(self) -> None:
        """In a forked child: never reuse what has been cached or handed out so far."""
        return None

    def _page_source(self, stream: Stream | None, cached: bool) -> Pages:
        native = self.backend._page_source(cached)
        return native or BackendPages(SegmentSupplier(self.unfreed, stream))

    def _wait_for_exported(self, pool: Pool) -> bool:
        """Before it grows: a stream that is far behind must not make exported blocks pile up.

        They wait for every stream, since torch does not say where it uses them. True if it waited.
        """
        most = max(_MOST_WAITING, 4 * pool.largest_waiting)
        if pool.exports_waiting <= most or self.backend.capturing():
            return False
        if not pending.wait_until(lambda: pool.exports_waiting <= most, self.place):
            raise out_of_memory(
                f"{self.place} out of memory. {format_size(pool.exports_waiting)} of freed blocks "
                "wait for a stream that is paused or failing, so it takes no more.",
                "device",
            )
        return True

    def _refuse_capture(self, stream: Stream | None) -> None:
        """A graph would go on using a block that we reuse."""
        if stream is not None and self.backend.capturing():
            raise UnsupportedError(
                f"{self.place} cannot allocate during graph capture with the strategy "
                f"{self.name!r}; allocate beforehand, or use the strategy 'torch'"
            )


def made_current(stream: Stream | None) -> contextlib.AbstractContextManager[object]:
    if not queues_work(stream) or stream is stream.backend.current_stream(stream.place.index or 0):
        return contextlib.nullcontext()
    return stream
