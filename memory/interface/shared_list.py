"""SharedList: a sequence that is pickled once, into blocks that other processes can hold."""

from __future__ import annotations

import array
import copy
import copyreg
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from memory._errors import FormatError, InvalidTypeError, InvalidValueError, NotInitializedError
from memory._forks import no_fork
from memory._native.packed import PackedItems
from memory._native.signals import is_interrupt
from memory.interface import functions
from memory.interface.buffer import Buffer
from memory.interface.item_pickler import ItemPickler
from memory.interface.place import SHARED, Place, PlaceLike
from memory.interface.sizes import format_size
from memory.interface.table import utils

T = TypeVar("T")
_PICKLE_VERSION = 1
# A chunk is gathered in private memory, and a message names each chunk. So they grow with the list.
_LEAST_CHUNK, _MOST_CHUNK, _CHUNKS_PER_DOUBLING = 1 << 20, 64 << 20, 32


class SharedList(PackedItems, Sequence[T]):
    """A read-only sequence that all processes read from one copy: `SharedList(map(parse, file))`.

    Each item is pickled as it comes, and every read gives a new copy of it. On `shared` and `disk`
    it crosses to other processes by reference. It serves as a map-style dataset.
    """

    __module__ = "memory"
    __slots__ = ("__dict__", "__weakref__", "_place")

    def __init__(self, items: Iterable[T] = (), place: PlaceLike = "shared") -> None:
        if not utils.initialized:
            raise NotInitializedError("SharedList() was called before memory.init()")
        if not Place.of(place).is_host:
            raise InvalidValueError(f"a SharedList needs a host place, like 'disk', got {place!r}")
        try:
            iterator = iter(items)
        except TypeError as error:
            raise InvalidTypeError(f"items must be iterable, got {items!r}: {error}") from None
        self._place = functions.current_place(place)
        self._hold(tuple(_pack(iterator, self._place)))

    @property
    def place(self) -> Place:
        """Where its bytes are. In a job that spills, what does not fit `shared` is on `disk`."""
        return self._place

    @property
    def nbytes(self) -> int:
        """The bytes of its one packed copy."""
        return sum(chunk.nbytes for chunk in self._chunks)

    if TYPE_CHECKING:

        @overload
        def __getitem__(self, key: int, /) -> T: ...
        @overload
        def __getitem__(self, key: slice, /) -> list[T]: ...
        def __getitem__(self, key: int | slice, /) -> T | list[T]: ...

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<SharedList of {len(self):,} items, {format_size(self.nbytes)} on {self.place}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> SharedList[T]:
        """Its items cannot change, so a copy needs no bytes of its own."""
        made = memo[id(self)] = copy.copy(self)
        vars(made).update(copy.deepcopy(vars(self), memo))
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        """The chunks are Buffers, which multiprocessing sends by reference and pickle by value."""
        state = {"version": _PICKLE_VERSION, "place": str(self.place), "chunks": self._chunks}
        state["attributes"] = vars(self)  # of a subclass
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != _PICKLE_VERSION:
            raise FormatError(
                f"this SharedList was pickled in format {state.get('version')!r}, and this release "
                f"reads format {_PICKLE_VERSION}; upgrade device-memory"
            )
        vars(self).update(state["attributes"])
        self._place = Place.of(state["place"])
        self._hold(tuple(state["chunks"]))


def _pack(items: Iterator[Any], place: Place) -> Iterator[Buffer]:
    """See packed.pyx for a chunk's layout."""
    file, starts, packed = io.BytesIO(), array.array("I"), 0
    pickler, full = ItemPickler(file), _LEAST_CHUNK
    for index, item in enumerate(items):
        starts.append(file.tell())
        try:
            pickler.dump(item)
        except Exception as error:
            if is_interrupt(error) or isinstance(error, MemoryError):
                raise
            raise InvalidTypeError(
                f"item {index}, a {type(item).__name__}, cannot be pickled: {error}"
            ) from error
        pickler.memo = {}  # clear_memo would keep the table that the largest item has needed
        if file.tell() >= full:
            packed += file.tell()
            yield _chunk(file, starts, place)
            full = min(max(packed // _CHUNKS_PER_DOUBLING, _LEAST_CHUNK), _MOST_CHUNK)
    if starts:
        yield _chunk(file, starts, place)


def _chunk(file: io.BytesIO, starts: array.array[int], place: Place) -> Buffer:
    """It empties both."""
    with no_fork():
        from memory.shared.spilled_storages import place_with_room

    file.write(bytes(-file.tell() % 4))
    starts.append(len(starts))
    file.write(starts[1:])
    nbytes = file.tell()
    chunk = Buffer(place_with_room(nbytes, lasts=True) if place is SHARED else place, nbytes)
    with file.getbuffer() as data:
        memoryview(chunk.view())[:] = data[: chunk.nbytes]
    file.seek(0)
    del starts[:]
    return chunk
