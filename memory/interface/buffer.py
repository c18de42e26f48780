"""Buffer: a workspace that is reused."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from memory._errors import (
    FormatError,
    FreedError,
    InvalidTypeError,
    InvalidValueError,
    StateError,
    UnsupportedError,
)
from memory._native.checks import check_size
from memory._native.handles import Allocation, BufferBase
from memory._native.leases import can_block_on
from memory._native.operands import operand
from memory._native.signals import Ignoring
from memory.interface import functions
from memory.interface.sizes import format_size
from memory.interface.threads import check_reclaim, open_tags, reclaiming, with_value

if TYPE_CHECKING:
    import torch

    from memory.interface.place import PlaceLike
    from memory.interface.protocols import Reservation
    from memory.interface.streams import Event, StreamLike

_DENSE_PICKLE, _SPARSE_PICKLE = 1, 2  # versions of the format


class Buffer(BufferBase):
    """Memory that grows on demand, with all the exports of an Allocation.

    Example: `scratch = Buffer("cpu"); x = scratch.alloc((8, 8), torch.float32)`.

    A failure to grow loses nothing. Growth may move the Buffer, and earlier views and tensors then
    keep the old block. With `max_nbytes` it never moves: it commits pages in place as it grows up
    to that size, and can `sleep`. With `sparse=True` it never moves either, and has only the pages
    that you `commit`. It keeps the tags that it was made under. One thread at a time may change a
    Buffer.
    """

    __slots__ = ("__weakref__", "_holes", "_max_nbytes", "_reservation", "_stream", "_tag", "_tags")

    def __init__(
        self,
        place: PlaceLike,
        nbytes: int = 0,
        *,
        stream: StreamLike | None = None,
        tag: str | None = None,
        max_nbytes: int | None = None,
        sparse: bool = False,
    ) -> None:
        if not isinstance(sparse, bool):
            raise InvalidTypeError(f"sparse must be True or False, got {sparse!r}")
        if sparse and max_nbytes is None:
            max_nbytes = check_size(nbytes, "nbytes")
        self._stream, self._tag, self._tags = stream, tag, open_tags.get()
        self._max_nbytes = None if max_nbytes is None else check_size(max_nbytes, "max_nbytes")
        self._reservation: Reservation | None = None
        self._holes: Reservation | None = None  # the same, if it is sparse
        if self._max_nbytes is None:
            self._take_over(functions.alloc(place, nbytes, stream=stream, tag=tag))
            return
        block, self._reservation = functions.reserve_buffer(place, self._max_nbytes, stream, tag)
        self._take_over(block)
        self._lease().sparse = sparse
        self._holes = self._reservation if sparse else None
        self.resize(nbytes)
        self._reservation.attach(self)

    @classmethod
    def _around(cls, block: Allocation, tag: str | None) -> Buffer:
        """One that takes over a block. It needs no table."""
        buffer = cls.__new__(cls)
        buffer._stream = buffer._max_nbytes = buffer._reservation = buffer._holes = None
        buffer._tag, buffer._tags = tag, open_tags.get()
        buffer._take_over(block)
        return buffer

    @property
    def capacity(self) -> int:
        """The bytes that it has without growing. `nbytes` is the part in use."""
        return self._lease().nbytes

    @property
    def max_nbytes(self) -> int | None:
        """The most that it can grow to in place, or None if it has no such reservation."""
        return self._max_nbytes

    @property
    def sparse(self) -> bool:
        """Whether it has only the pages that were committed."""
        return self._lease().sparse

    @property
    def page_size(self) -> int:
        """The unit in which a Buffer that is sparse or has `max_nbytes` takes memory."""
        return self._reserved("page_size").page_size

    @property
    def committed(self) -> int:
        """What limits and budgets count for it: its whole pages, or else `capacity`."""
        return self.capacity if self._reservation is None else self._reservation.committed

    @property
    def asleep(self) -> bool:
        """Whether it is between `sleep` and `wake`."""
        return self._lease().asleep

    def reserve(self, nbytes: int, *, reclaim: bool = True) -> None:
        """Make `capacity` at least this, keeping `nbytes` and the contents."""
        self._check_awake()
        check_reclaim(reclaim)
        if (nbytes := check_size(nbytes, "nbytes")) > self.capacity:
            size = self.nbytes
            reclaiming(reclaim, self._grow, nbytes, self._copy_to)
            self._set_size(size)

    def resize(self, nbytes: int, *, reclaim: bool = True) -> None:
        """Change `nbytes`, keeping the contents that still fit. It grows to exactly this."""
        self.reserve(nbytes, reclaim=reclaim)
        self._set_size(nbytes)

    def shrink_to_fit(self) -> None:
        """Give back what lies beyond `nbytes` and its live exports, and lower `capacity` to that.

        Without `max_nbytes` it may move, unless that would leave an export behind.
        """
        self._check_awake()
        if self._reservation is not None:
            return self._reservation.shrink_to_fit()
        size = self.nbytes
        if (nbytes := max(size, self._exported_end())) == self.capacity:
            return None

        def move() -> None:
            if self._is_only_holder():
                self._move(nbytes, self._copy_to)

        with_value(open_tags, self._tags, functions.grow_buffer, self, nbytes, self._tag, move)
        return self._set_size(size)

    def commit(self, offset: int, nbytes: int, *, reclaim: bool = True) -> None:
        """Give pages to a part of a sparse Buffer: `arena.commit(0, arena.page_size)`.

        Both are multiples of `page_size`. Pages that are there keep their contents, and those of
        new ones are undefined.
        """
        if reclaim is not True:
            check_reclaim(reclaim)
        (self._holes or self._not_sparse("commit")).commit(offset, nbytes, reclaim)

    def decommit(self, offset: int, nbytes: int) -> None:
        """Give back the pages in a part of a sparse Buffer. It never waits.

        They stop counting at once, and go back when the work that is queued now is done.
        """
        (self._holes or self._not_sparse("decommit")).decommit(offset, nbytes)

    def sleep(
        self, keep: bool = True, *, to: PlaceLike | None = None, stream: StreamLike | None = None
    ) -> Event | None:
        """Give the pages back and keep the address: `cache.sleep(keep=False)`.

        `keep` parks the contents on the host place `to`, by default `cpu`. Its tensors raise until
        `wake`. With no stream it waits for the Buffer's work. With one it is queued behind that,
        and the pages go back after the event that it returns.
        """
        return self._reserved("sleep()").sleep(keep, to, stream)

    def wake(self, *, stream: StreamLike | None = None, reclaim: bool = True) -> Event | None:
        """Take the pages again that were in use. If there is no room it stays asleep.

        With a stream the contents come back as by a queued `copy`, whose event it returns.
        """
        return reclaiming(reclaim, self._reserved("wake()").wake, stream)

    def free(self) -> None:
        """Drop this handle's claim. Views and tensors keep theirs. A repeat is harmless."""
        self._reservation = self._holes = None
        super().free()

    def to(self, place: PlaceLike) -> Buffer:
        """A new Buffer with a copy of the contents, on any place.

        It has no `max_nbytes`, unless this one is sparse and the place can have such a Buffer too.
        """
        self._check_awake()
        other = None
        if self.sparse:
            with Ignoring(UnsupportedError):
                other = Buffer(place, self.nbytes, tag=self._tag, sparse=True)
        other = other or Buffer(place, self.nbytes, tag=self._tag)
        self._wait_for_writers()
        for offset, nbytes in self._runs():
            other._put(offset, self.view(offset, nbytes))
        return other

    def __repr__(self) -> str:
        text = super().__repr__()[:-1]
        with Ignoring(FreedError):
            if self.sparse:
                text += f", sparse with {format_size(self.committed)} committed"
            elif self.capacity != self.nbytes:
                text += f", holding {format_size(self.capacity)}"
            if self._max_nbytes not in (None, self.nbytes if self.sparse else None):
                text += f", up to {format_size(self._max_nbytes or 0)}"
        return text + ">"

    def _reserved(self, call: str) -> Reservation:
        self._lease()  # a freed Buffer says so
        if self._reservation is None:
            why = ", as on that place none can" if self.place.kind in ("shared", "disk") else ""
            raise UnsupportedError(f"{call} needs max_nbytes, and {self!r} has none{why}")
        return self._reservation

    def _not_sparse(self, call: str) -> NoReturn:
        self._lease()
        raise UnsupportedError(f"{call}() needs a Buffer with sparse=True, got {self!r}")

    def _grow_for_tensor(self, nbytes: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        """For `alloc`. Where there are no tensors, it fails before the old block is dropped."""
        self._grow(nbytes, lambda block: block.tensor(dtype, shape))

    def _grow(self, nbytes: int, prepare: Callable[[Allocation], object]) -> None:
        """`prepare` gets the new block, if it takes one."""
        if self._max_nbytes is not None:
            if nbytes > self._max_nbytes:
                raise InvalidValueError(
                    f"{nbytes} bytes are more than this Buffer's max_nbytes, {self._max_nbytes}"
                )
            return self._reserved("resize()").grow(nbytes)
        move = functools.partial(self._move, nbytes, prepare)
        return with_value(
            open_tags, self._tags, functions.grow_buffer, self, nbytes, self._tag, move
        )

    def _move(self, nbytes: int, prepare: Callable[[Allocation], object]) -> None:
        block = functions.alloc(self.place, nbytes, stream=self._stream, tag=self._tag)
        prepare(block)
        self._take_over(block)

    def _runs(self) -> list[tuple[int, int]]:
        """The offsets and lengths of the parts of `nbytes` that have pages."""
        return [(0, self.nbytes)] if self._holes is None else self._holes.runs(self.nbytes)

    def _put(self, offset: int, data: Any) -> None:
        if self._holes is not None:
            start, end = offset - offset % self.page_size, offset + data.nbytes
            self.commit(start, end + -end % self.page_size - start)
        functions.copy(self, data, dst_offset=offset)

    def _copy_to(self, target: object) -> None:
        self._wait_for_writers()
        functions.copy(target, self)

    def _wait_for_writers(self) -> None:
        # No variable keeps the lease: in a traceback it would count as a holder.
        if self._lease().stream is not None and self._lease().source.backend.capturing():
            raise UnsupportedError(f"{self!r} cannot be moved or copied during graph capture")
        for recorded in tuple(self._lease().streams or ()):  # a queued copy may still be writing it
            if can_block_on(recorded):
                recorded.synchronize()
        for copy in operand(self, "the Buffer").copies_ahead(False, None) or ():
            if not can_block_on(copy.stream, copy.event):
                raise StateError(
                    f"{self!r} cannot be moved or copied while a copy into it is queued on "
                    f"{copy.stream!r}, which cannot be waited for; is it paused?"
                )
        if self._stream is not None:  # a copy of nothing gives an event for any kind of stream
            functions.copy(self, b"", stream=self._stream).synchronize()  # type: ignore[union-attr]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        self._check_awake()
        self._wait_for_writers()
        runs = {offset: bytearray(nbytes) for offset, nbytes in self._runs()}
        for offset, data in runs.items():
            functions.copy(data, self, len(data), src_offset=offset)
        state = {"version": _DENSE_PICKLE, "place": str(self.place), "tag": self._tag}
        if self._max_nbytes is not None:
            state["max_nbytes"] = self._max_nbytes
        sparse = {"version": _SPARSE_PICKLE, "nbytes": self.nbytes, "runs": runs}
        # The stream names only `memory.Buffer`, so private modules are free to move.
        return Buffer, ("cpu",), state | (sparse if self.sparse else {"data": runs[0]})

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") not in (_DENSE_PICKLE, _SPARSE_PICKLE):
            raise FormatError(
                f"this Buffer was pickled in format {state.get('version')!r}, and this release "
                f"reads formats {_DENSE_PICKLE} and {_SPARSE_PICKLE}; upgrade device-memory"
            )
        sparse = state["version"] == _SPARSE_PICKLE
        Buffer.__init__(
            self,
            state["place"],
            state["nbytes"] if sparse else len(state["data"]),
            tag=state["tag"],
            max_nbytes=state.get("max_nbytes"),
            sparse=sparse,
        )
        for offset, data in (state["runs"] if sparse else {0: state["data"]}).items():
            self._put(offset, memoryview(data))
