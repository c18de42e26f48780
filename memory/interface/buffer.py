"""Buffer: a workspace that is reused."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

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
from memory.interface.threads import open_tags

if TYPE_CHECKING:
    import torch

    from memory.interface.place import PlaceLike
    from memory.interface.protocols import Reservation
    from memory.interface.streams import StreamLike

_PICKLE_VERSION = 1


class Buffer(BufferBase):
    """Memory that grows on demand, with all the exports of an Allocation.

    Example: `scratch = Buffer("cpu"); x = scratch.alloc((8, 8), torch.float32)`.

    A failure to grow loses nothing. Growth may move the Buffer, and earlier views and tensors then
    keep the old block. With `max_nbytes` it never moves: it commits pages in place as it grows up
    to that size, and can `sleep`. It keeps the tags that it was made under. One thread at a time
    may change a Buffer.
    """

    __slots__ = ("__weakref__", "_max_nbytes", "_reservation", "_stream", "_tag", "_tags")

    def __init__(
        self,
        place: PlaceLike,
        nbytes: int = 0,
        *,
        stream: StreamLike | None = None,
        tag: str | None = None,
        max_nbytes: int | None = None,
    ) -> None:
        self._stream, self._tag, self._tags = stream, tag, open_tags.get()
        self._max_nbytes = None if max_nbytes is None else check_size(max_nbytes, "max_nbytes")
        self._reservation: Reservation | None = None
        if self._max_nbytes is None:
            self._take_over(functions.alloc(place, nbytes, stream=stream, tag=tag))
            return
        block, self._reservation = functions.reserve_buffer(place, self._max_nbytes, stream, tag)
        self._take_over(block)
        self.resize(nbytes)

    @classmethod
    def _around(cls, block: Allocation, tag: str | None) -> Buffer:
        """One that takes over a block. It needs no table."""
        buffer = cls.__new__(cls)
        buffer._stream = buffer._max_nbytes = buffer._reservation = None
        buffer._tag, buffer._tags = tag, open_tags.get()
        buffer._take_over(block)
        return buffer

    @property
    def capacity(self) -> int:
        """The bytes held and counted. It never shrinks. `nbytes` is the part in use."""
        return self._lease().nbytes

    @property
    def max_nbytes(self) -> int | None:
        """The most that it can grow to in place, or None if it has no such reservation."""
        return self._max_nbytes

    @property
    def asleep(self) -> bool:
        """Whether it is between `sleep` and `wake`."""
        return self._lease().asleep

    def reserve(self, nbytes: int) -> None:
        """Make `capacity` at least this, keeping `nbytes` and the contents."""
        self._check_awake()
        if (nbytes := check_size(nbytes, "nbytes")) > self.capacity:
            size = self.nbytes
            self._grow(nbytes, self._copy_to)
            self._set_size(size)

    def resize(self, nbytes: int) -> None:
        """Change `nbytes`, keeping the contents that still fit. It grows to exactly this."""
        self.reserve(nbytes)
        self._set_size(nbytes)

    def sleep(self, keep: bool = True) -> None:
        """Give the pages back and keep the address: `cache.sleep(keep=False)`.

        `keep` parks a device's contents on the host. Its tensors are good again after `wake`, and
        must not be used until then. It waits for the Buffer's streams.
        """
        if not isinstance(keep, bool):
            raise InvalidTypeError(f"keep must be True or False, got {keep!r}")
        self._under_own_tags(self._reserved("sleep").sleep, self, keep)

    def wake(self) -> None:
        """Take pages again. If there is no room it stays asleep, with any parked contents."""
        self._under_own_tags(self._reserved("wake").wake, self)

    def free(self) -> None:
        """Drop this handle's claim. Views and tensors keep theirs. A repeat is harmless."""
        self._reservation = None  # and with it any parked contents
        super().free()

    def to(self, place: PlaceLike) -> Buffer:
        """A new Buffer with a copy of the contents and no `max_nbytes`, on any place."""
        self._check_awake()
        other = Buffer(place, self.nbytes, tag=self._tag)
        self._copy_to(other)
        return other

    def __repr__(self) -> str:
        text = super().__repr__()[:-1]
        with Ignoring(FreedError):
            if self.capacity != self.nbytes:
                text += f", holding {format_size(self.capacity)}"
            if self._max_nbytes is not None:
                text += f", up to {format_size(self._max_nbytes)}"
        return text + ">"

    def _reserved(self, call: str) -> Reservation:
        self._lease()  # a freed Buffer says so
        if self._reservation is None:
            raise UnsupportedError(f"{call}() needs max_nbytes, and {self!r} has none")
        return self._reservation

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
            return self._under_own_tags(self._reserved("resize").grow, self, nbytes)

        def move() -> None:
            block = functions.alloc(self.place, nbytes, stream=self._stream, tag=self._tag)
            prepare(block)
            self._take_over(block)

        self._under_own_tags(functions.grow_buffer, self, nbytes, self._tag, move)

    def _under_own_tags(self, function: Callable[..., None], *args: object) -> None:
        if open_tags.get() is self._tags:
            return function(*args)
        context = contextvars.copy_context()
        context.run(open_tags.set, self._tags)
        context.run(function, *args)

    def _copy_to(self, target: object) -> None:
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
        functions.copy(target, self)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        self._check_awake()
        data = bytearray(self.nbytes)
        self._copy_to(data)
        state = {"version": _PICKLE_VERSION, "place": str(self.place), "tag": self._tag}
        if self._max_nbytes is not None:
            state["max_nbytes"] = self._max_nbytes
        # The stream names only `memory.Buffer`, so private modules are free to move.
        return Buffer, ("cpu",), state | {"data": data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != _PICKLE_VERSION:
            raise FormatError(
                f"this Buffer was pickled in format {state.get('version')!r}, and this release "
                f"reads format {_PICKLE_VERSION}; upgrade device-memory"
            )
        Buffer.__init__(
            self,
            state["place"],
            len(state["data"]),
            tag=state["tag"],
            max_nbytes=state.get("max_nbytes"),
        )
        functions.copy(self, state["data"])
