"""Stream and Event, and the stream of a device that has none."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    ForwardRef,
    Protocol,
    Self,
    TypeAlias,
    TypeGuard,
    Union,
    final,
)

from memory._errors import InvalidTypeError, UnsupportedError
from memory._native.signals import Undo, close_scope
from memory.interface.place import Place
from memory.interface.signals import enter_scope


def check_priority(priority: object) -> int:
    if isinstance(priority, bool) or not isinstance(priority, int):
        raise InvalidTypeError(f"a stream's priority must be an integer, got {priority!r}")
    return priority


class Event(Protocol):
    """A point in a stream's work."""

    def query(self) -> bool:
        """Whether the stream has passed it. Never blocks."""

    def synchronize(self) -> None:
        """Block until the stream has passed it."""


def check_event(event: Event) -> Event:
    if not (hasattr(event, "query") and hasattr(event, "synchronize")):
        raise InvalidTypeError(f"expected an Event or a torch event, got {event!r}")
    return event


class Stream(Protocol):
    """An ordered queue of work on one device. `with stream:` makes it current.

    A back end subclasses it, and keeps one object for each of its streams.
    """

    place: Place  # its device
    backend: Any  # its Backend
    priority: int = 0  # lower is more urgent
    native: Any = None  # the torch stream, or the driver's own

    @functools.cached_property  # which, unlike a property, lets a subclass assign it
    def ptr(self) -> int:
        """The driver's handle, such as a `cudaStream_t`. It does not keep the stream alive."""
        raise UnsupportedError(f"a stream of {self.place} has no raw pointer")

    def __cuda_stream__(self) -> tuple[int, int]:
        """The stream protocol of cuda.core and CuPy: its version, and `ptr`."""
        if self.backend._exports.cuda_stream_handle(self) is None:
            raise UnsupportedError(f"__cuda_stream__ is for cuda, not for {self.place}")
        return 0, self.ptr

    def pause(self) -> None:
        """On a simulated device, start no more work until `resume()`."""
        raise UnsupportedError(f"only a simulated stream can be paused, not one of {self.place}")

    def resume(self) -> None:
        """Undo `pause()`."""
        raise UnsupportedError(f"only a simulated stream can be resumed, not one of {self.place}")

    def launch(self, fn: Callable[..., object], /, *args: Any) -> None:
        """Run `fn(*args)` as work of this stream: `stream.launch(torch.relu_, x)`.

        Unless a back end can queue it, it runs now, once the earlier work is done.
        """
        self.synchronize()
        with self:
            fn(*args)

    def record_event(self) -> Event:
        """An event that completes once the work queued so far has."""

    def wait_event(self, event: Event) -> None:
        """Hold later work until `event` completes. The library passes only this back end's own."""
        check_event(event).synchronize()

    def wait_stream(self, stream: StreamLike) -> None:
        """Hold later work until the work now on `stream` is done."""
        if not hasattr(stream, "record_event"):
            raise InvalidTypeError(f"expected a Stream or a torch stream, got {stream!r}")
        # torch's CPU streams give no event.
        if stream is not self and (event := stream.record_event()) is not None:
            self._follow(stream, event)

    def _follow(self, stream: StreamLike, event: Any) -> None:
        """Wait for an event of that stream. One driver cannot wait for another's."""
        if getattr(stream, "backend", None) is self.backend:
            self.wait_event(event)
        else:
            event.synchronize()

    def synchronize(self) -> None:
        """Block until the work queued so far is done."""
        self.record_event().synchronize()

    def can_wait(self) -> bool:
        """False while waiting for this stream is illegal or endless, as in graph capture."""
        return True

    def kept_in_capture(self) -> Stream:
        """This stream, or the current one if this one's work would escape a graph capture."""
        if not self.backend.capturing():
            return self
        current: Stream = self.backend.current_stream(self.place.index or 0)
        with self:
            return self if self.backend.capturing() else current

    def _open(self, undo: Undo) -> Self:
        undo.enter(self.backend.use_stream(self))
        return self

    _per_thread: bool = True
    if TYPE_CHECKING:

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *exception: object) -> None:
            return None
    else:
        __enter__, __exit__ = enter_scope, close_scope

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.place}, priority {self.priority}>"


if TYPE_CHECKING:
    import torch

    StreamLike: TypeAlias = Stream | torch.Stream
    """To annotate an argument that takes any stream."""
else:  # as for PlaceLike
    StreamLike = Union[Stream, ForwardRef("Stream", module="torch")]  # noqa: UP007


class Done(Event):
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        return None


@final
class ImmediateStream(Stream):
    """Does its work before returning."""

    _outlives_its_work = True

    def __init__(self, backend: Any, place: Place, priority: int = 0) -> None:
        self.backend, self.place, self.priority = backend, place, priority

    def record_event(self) -> Event:
        return Done()


def queues_work(stream: Stream | None) -> TypeGuard[Stream]:
    return stream is not None and type(stream) is not ImmediateStream


def outlives_its_work(stream: Stream) -> bool:
    """Whether the object is sure to stay alive until its queued work is done, as our own are."""
    return getattr(stream, "_outlives_its_work", False)


def is_external(stream: Stream | None) -> bool:
    """Whether its owner may destroy it unseen. We then touch it only when a caller names it."""
    return getattr(stream, "_external", False)
