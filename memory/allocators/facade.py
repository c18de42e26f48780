"""The facade: an allocator for each place, and what happens when one has no room."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import attrs

from memory._errors import InvalidTypeError, InvalidValueError, OutOfMemoryError, PlaceError
from memory._native.checks import check_size
from memory._native.handles import Allocation
from memory._native.router import Routes, StreamRoute
from memory._native.signals import Undo
from memory.allocators.arena import Arena
from memory.allocators.arenas import Arenas
from memory.allocators.reclaimers import Reclaimers, Shortage
from memory.backends.adoption import adopt_supplied
from memory.backends.devices import stream_reader
from memory.backends.ordering import make_for_stream
from memory.backends.torch_tensors import means_no_room
from memory.interface.place import Place, PlaceLike
from memory.interface.protocols import Allocator
from memory.interface.signals import Scope
from memory.interface.streams import Stream, StreamLike
from memory.interface.table import utils
from memory.interface.threads import may_reclaim

T = TypeVar("T")
_HOST_PATIENCE = 0.1  # seconds. A busy device must not hold up a release on the host.


class _Thread(threading.local):
    supplying: frozenset[Place] = frozenset()  # places whose user allocator is running


class Facade:
    def __init__(self, arenas: Arenas) -> None:
        self.arenas, self._devices = arenas, arenas.devices
        self._supplied: dict[Place, Allocator] = {}
        self.reclaimers = Reclaimers()
        self._thread = _Thread()
        self.routes = Routes()  # read by the native router

    def get(self, place: PlaceLike, stream: StreamLike | None = None) -> Allocator:
        arena = self.arenas.get(place)
        supplied = self._supplied.get(arena.place)
        return _Bound(self, arena, self.checked_stream(arena, stream), lambda: supplied)

    def get_following(self, place: Place, stream: Stream | None) -> Allocator:
        """Like `get`, but the result follows later calls of `set`."""
        arena = self.arenas.get(place)
        arena.claimed |= stream is not None
        return _Bound(self, arena, stream, lambda: self._supplier_of(place))

    def _supplier_of(self, place: Place) -> Allocator | None:
        """The user's allocator, unless the call comes from inside it."""
        return None if place in self._thread.supplying else self._supplied.get(place)

    def set(self, place: PlaceLike, allocator: Allocator | None) -> None:
        arena = self.arenas.get(place)
        if isinstance(allocator, _Bound) and allocator.arena is arena and not allocator.stream:
            allocator = allocator.supplied()
        if allocator is None:
            self._supplied.pop(arena.place, None)
        elif all(callable(getattr(allocator, name, None)) for name in ("allocate", "release")):
            self._supplied[arena.place] = allocator
        else:
            raise InvalidTypeError(f"an allocator has allocate() and release(), got {allocator!r}")
        self.routes.clear()

    def __repr__(self) -> str:
        supplied = ", ".join(map(str, self._supplied)) or "no place"
        return f"<AllocatorFacade, with an allocator of yours on {supplied}>"

    def is_supplied(self, place: Place) -> bool:
        return place in self._supplied

    def alloc(self, place: PlaceLike, nbytes: int, stream: StreamLike | None) -> Allocation:
        arena, nbytes = self.arenas.get(place), check_size(nbytes, "nbytes")
        supplied = self._supplier_of(arena.place)
        ours = self.checked_stream(arena, stream)
        block = self.allocate(arena, nbytes, ours, supplied)
        if arena.place not in self._supplied:
            self._route_natively(arena, place, stream, ours)
            if arena.place in self._supplied:  # set() ran meanwhile
                self.routes.clear()
        return block

    def _route_natively(
        self, arena: Arena, place: PlaceLike, stream: StreamLike | None, ours: Stream | None
    ) -> None:
        """So that the next call with these arguments needs no Python."""
        strategy, backend = arena.strategy, arena.backend
        if (pool := strategy.host_pool()) is not None:
            self.routes.add(place, None, pool)
        elif (current := stream_reader(backend, arena.index)) is not None:
            route = StreamRoute(current, ours, strategy.cache_of, strategy.works_in_capture)
            self.routes.add(place, stream, route, arena.index_reader_for(place), arena.index)

    def checked_stream(self, arena: Arena, stream: StreamLike | None) -> Stream | None:
        if stream is None:
            return None
        ours = self._devices.stream(stream)
        if not arena.host and ours.place is not arena.place:
            raise PlaceError(f"memory on {arena.place} cannot be for a stream of {ours.place}")
        return ours

    def allocate(
        self, arena: Arena, nbytes: int, stream: Stream | None, supplied: Allocator | None
    ) -> Allocation:
        own = self.own_stream(arena, stream)
        attempt: Callable[[], Allocation | None] = functools.partial(arena.attempt, nbytes, own)
        if supplied is not None and nbytes:
            attempt = functools.partial(self._allocate_supplied, supplied, arena, nbytes, own)

        def try_harder() -> Allocation | None:
            return attempt() or (None if supplied else arena.strategy.take_gap(nbytes, own))

        block = attempt() or self.insist(arena, nbytes, own, try_harder, supplied)
        if own is None and stream is not None:  # host memory has no pool per stream
            make_for_stream(block._lease(), stream)
        return block

    def insist(
        self,
        arena: Arena,
        nbytes: int,
        stream: Stream | None,
        attempt: Callable[[], T | None],
        supplied: Allocator | None = None,
        replaced: Allocation | None = None,
    ) -> T:
        """After a failure: makes room step by step until `attempt` succeeds, or else raises."""
        shortage = functools.partial(Shortage, self.arenas, arena, nbytes, stream, replaced)
        can_free = not arena.backend.capturing()
        if can_free and may_reclaim.get():
            was_capped = shortage().is_capped
            for _ in self._free_something(shortage):
                if result := self._try_again(shortage, was_capped, attempt, supplied):
                    return result
        elif can_free and not may_reclaim.get() and not shortage().is_capped:
            arena.strategy.purge()  # the place's own cache, which needs no wait
            if result := attempt():
                return result
        raise arena.refusal(nbytes, stream, replaced)

    def _try_again(
        self,
        shortage: Callable[[], Shortage],
        was_capped: bool,
        attempt: Callable[[], T | None],
        supplied: Allocator | None,
    ) -> T | None:
        """No cache counts against a limit or a budget, so none is emptied for one."""
        before = shortage()
        if was_capped or before.is_capped or before.is_hopeless():
            if before.is_capped and not before.is_hopeless():
                self._release_supplied(before.arena, supplied)  # whose cache may be blocks of ours
                before.arena.let_go()
            if (result := attempt()) or shortage().is_capped or before.is_hopeless():
                return result
        self._release(before.arena, supplied, urgent=True)
        return attempt()

    def own_stream(self, arena: Arena, stream: Stream | None) -> Stream | None:
        """The stream that a new block belongs to."""
        if arena.host:
            return None
        # A graph's memory must come from the graph's pool, which only its streams reach.
        return stream.kept_in_capture() if stream else arena.backend.current_stream(arena.index)

    def _free_something(self, shortage: Callable[[], Shortage]) -> Iterator[None]:
        """Takes ever more costly steps, and yields after each."""
        if not shortage().is_hopeless():
            yield  # the cache may be enough
            if gc.isenabled():
                gc.collect()
                yield
        yield from self.reclaimers.ask(shortage)

    def _supplying(self, place: Place) -> Scope[None]:
        def mark(undo: Undo) -> None:
            undo.add(setattr, self._thread, "supplying", self._thread.supplying)
            self._thread.supplying |= {place}

        return Scope(mark)

    def _allocate_supplied(
        self, supplied: Allocator, arena: Arena, nbytes: int, stream: Stream | None
    ) -> Allocation | None:
        try:
            with self._supplying(arena.place), stream or contextlib.nullcontext():
                given: object = supplied.allocate(nbytes)
        except OutOfMemoryError:
            raise  # from a wrapped allocator, which has tried everything already
        except Exception as error:
            if not means_no_room(error):
                raise
            return None
        if not isinstance(given, Allocation):
            return adopt_supplied(arena.strategy.adopting.get(stream), given, nbytes, stream)
        if given.place is not arena.place or given.nbytes < nbytes:
            raise InvalidValueError(f"{nbytes} bytes on {arena.place} were asked for, got {given}")
        given._set_size(nbytes)
        return given

    def release(self, place: PlaceLike | None = None) -> int:
        arenas = self.arenas.opened() if place is None else [self.arenas.get(place)]
        return sum(self._release(arena, self._supplier_of(arena.place)) for arena in arenas)

    def _release(self, arena: Arena, supplied: Allocator | None, urgent: bool = False) -> int:
        released = self._release_supplied(arena, supplied)
        return released + arena.release(_HOST_PATIENCE if arena.host and not urgent else math.inf)

    def _release_supplied(self, arena: Arena, supplied: Allocator | None) -> int:
        with self._supplying(arena.place):
            return 0 if supplied is None else supplied.release() or 0


def standard_facade() -> Facade | None:
    """That of the table, if the table has ours. It is a feature's way to the arenas."""
    facade = (
        utils.allocator_facade() if utils.initialized and utils.methods.allocator_facade else None
    )
    return facade if isinstance(facade, Facade) else None


@attrs.frozen(repr=False)
class _Bound:
    """The Allocator of one place. With no stream it allocates for the current one."""

    facade: Facade
    arena: Arena
    stream: Stream | None
    supplied: Callable[[], Allocator | None]

    def allocate(self, nbytes: int, /) -> Allocation:
        size = check_size(nbytes, "nbytes")
        return self.facade.allocate(self.arena, size, self.stream, self.supplied())

    def release(self) -> int:
        return self.facade._release(self.arena, self.supplied())

    def __repr__(self) -> str:
        return f"<Allocator of {self.arena.place}, strategy {self.arena.settings.strategy}>"
