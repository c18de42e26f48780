"""The types that cross the table, and that the interface does not implement."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import attrs

if TYPE_CHECKING:
    from memory._native.handles import Allocation
    from memory.interface.backend import Backend
    from memory.interface.place import Place, PlaceLike
    from memory.interface.streams import Event, Stream, StreamLike

T_co = TypeVar("T_co", covariant=True)
F = TypeVar("F", bound=Callable[..., object])


class Allocator(Protocol):
    """Memory on one place."""

    def allocate(self, nbytes: int, /) -> Allocation:
        """A block for the current stream.

        One that you supply may return a tensor or a writable buffer instead. It is counted, and
        kept until the block's last holder has gone. Raise MemoryError when there is no room.
        """

    def release(self) -> int:
        """Give cached memory back, and say how many bytes."""


class AllocatorFacade(Protocol):
    """The allocator of each place."""

    def get(self, place: PlaceLike, stream: StreamLike | None = None) -> Allocator:
        """The allocator as it is now, so that it can be wrapped and put back."""

    def set(self, place: PlaceLike, allocator: Allocator | None) -> None:
        """Serve a place from `allocator`. None restores the standard one."""


class Counter(Protocol):
    """A live figure, cheap enough for hot loops."""

    @property
    def current(self) -> int:
        """The bytes now."""

    @property
    def peak(self) -> int:
        """The most bytes since the start, or since `reset_peak`."""


class WithBlock(Protocol):
    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...


class TagScope(WithBlock, Protocol):
    """A `with` block, or a decorator of functions, coroutines and generators."""

    def __call__(self, function: F) -> F: ...


class Measurement(WithBlock, Protocol):
    """What happened to a figure inside a `with` block. Readable during it and after."""

    @property
    def peak(self) -> int:
        """The highest value, above the one at the start."""

    @property
    def delta(self) -> int:
        """The value at the end, less the one at the start."""

    def as_dict(self) -> dict[str, int]:
        """Both figures, for JSON or a logger."""


class Trace(WithBlock, Protocol):
    """A recording, which runs for the length of its `with` block."""

    @property
    def dropped(self) -> int:
        """How many old events the ring has overwritten."""

    def snapshot(self) -> dict[str, Any]:
        """The blocks and events so far, in torch's snapshot format."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the snapshot. The file is replaced whole, or not at all."""

    def report(self, *, by: str | None = None, depth: int | None = None, top: int = 10) -> str:
        """The text of `device-memory report`, whose options these are. A notebook shows it with
        tables.
        """


@attrs.frozen(kw_only=True)
class ContextParts:
    """What `emplace_device_contexts` hands to `make_context`."""

    place: Place  # the device
    backend: Backend  # its back end
    stream: Stream  # the stream that the context is to work on
    allocator: Allocator  # the allocator of `place`
    host_allocator: Allocator  # the allocator of `cpu`
    pinned_allocator: Allocator  # the allocator of `pinned`
    current_stream: Callable[[], Stream] | None = None
    """Gives this thread's current stream on the device, where that is quicker than `backend`."""


class ContextCell(Protocol[T_co]):
    """A context that is built on first use."""

    @property
    def built(self) -> bool:
        """Whether the context has been made."""

    def get(self) -> T_co:
        """The context. Threads that ask at once get the same one. A failed build is tried again."""


class Reservation(Protocol):
    """The pages behind a Buffer that is sparse or has `max_nbytes`. A failure changes nothing."""

    @property
    def page_size(self) -> int: ...

    @property
    def committed(self) -> int: ...

    def attach(self, buffer: Allocation) -> None: ...

    def runs(self, end: int) -> list[tuple[int, int]]: ...

    def grow(self, nbytes: int) -> None: ...

    def shrink_to_fit(self) -> None: ...

    def commit(self, offset: int, nbytes: int, reclaim: bool) -> None: ...

    def decommit(self, offset: int, nbytes: int) -> None: ...

    def sleep(
        self, keep: bool, to: PlaceLike | None, stream: StreamLike | None
    ) -> Event | None: ...

    def wake(self, stream: StreamLike | None) -> Event | None: ...


Reclaimer = Callable[["Place", int], object]
