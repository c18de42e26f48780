"""Backend: what a family of devices must supply."""

from __future__ import annotations

import abc
import re
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, Self

import attrs

from memory._errors import InvalidTypeError, InvalidValueError, UnsupportedError
from memory._forks import no_fork
from memory._native.dispatch import ThreadIndex
from memory._native.operands import memory_at
from memory._native.signals import Undo
from memory.interface import kinds
from memory.interface.exports import ExportRules
from memory.interface.place import Place
from memory.interface.records import DeviceInfo, Usage
from memory.interface.signals import Scope
from memory.interface.streams import ImmediateStream, Stream
from memory.interface.threads import choice
from memory.interface.watchers import forget_cached

if TYPE_CHECKING:
    import torch

    from memory._native.pages import Pages


@attrs.frozen
class Span:
    """Bytes as a back end knows them: `nbytes` at `offset` in the memory behind `handle`.

    `handle` came from the back end's `allocate` or `reserve_range`, or is a flat byte tensor. It is
    None on the host places, where you use `memory()`, and for host memory that a framework's
    `alloc` gave for a `host_visible` device. `address` is real only where the back end is
    `addressable`. A span from `block.span()` holds the block, through `holder`.
    """

    place: Place  # where the bytes are
    handle: Any  # the back end's own name for the memory
    offset: int  # in bytes, from the start of `handle`
    address: int  # the address of the first byte
    nbytes: int  # its length
    holder: object = attrs.field(default=None, eq=False, repr=False)
    """What keeps the block alive, or None."""

    def memory(self) -> memoryview:
        """The bytes themselves, on a host place. The view holds what the span holds."""
        if not self.place.is_host:
            raise UnsupportedError(f"memory() is for host places, got {self.place}")
        view = memory_at(self.address, self.nbytes)
        if self.holder is None:
            return view
        with no_fork():
            import ctypes

        array = (ctypes.c_char * self.nbytes).from_buffer(view)
        vars(array)["holder"] = self.holder
        return memoryview(array).cast("B")

    def part(self, start: int, nbytes: int) -> Span:
        """The span of `nbytes` that begins `start` bytes into this one."""
        if not 0 <= start <= start + nbytes <= self.nbytes:
            raise InvalidValueError(f"a span of {self.nbytes} bytes has no {nbytes} from {start}")
        offset, address = self.offset + start, self.address + start
        return Span(self.place, self.handle, offset, address, nbytes, self.holder)


class AddressRange(Protocol):
    """Addresses that stay the same while pages come and go. It is released when it is dropped.

    It is the `handle` of the spans that lie in it. Offsets and sizes are multiples of `page_size`.
    Several threads may change different parts of it at once.
    """

    @property
    def address(self) -> int:
        """That of its first byte, where the back end is `addressable`."""

    @property
    def page_size(self) -> int:
        """A power of 2, which is the same for all ranges of a device."""

    def commit(self, offset: int, nbytes: int) -> None:
        """Give pages to these bytes, or raise MemoryError. `decommit` follows any failure."""

    def decommit(self, offset: int, nbytes: int) -> None:
        """Give back whichever of these pages it has. No queued work uses them."""


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}


class Backend(abc.ABC):
    """A family of devices. Five methods are required; docs/backends.md has an example.

    Pools, counters, limits and stream safety are built on top, and are not its concern.
    """

    kind: str  # the lower-case name of its places, as "toy" in "toy:0"
    addressable = False  # whether `address` works
    host_visible = False  # whether the CPU may read and write those addresses
    can_pin = False  # whether `pin` and `unpin` work
    alignment = 256  # the alignment of its blocks, in bytes: a power of 2 from 64
    strategies: tuple[str, ...] = ("pool", "direct")  # the first is the default
    lost_in_fork = False  # set it in a forked child that must not call the driver

    # These two and the private methods are capabilities of the library's own back ends alone.
    _exports = ExportRules()
    _torch: Any = None  # its TorchBackend, if torch drives the device

    _index: ThreadIndex
    _current: _Current
    _default_streams: dict[int, Stream]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)  # here, so that a subclass need not call __init__
        self._index, self._current, self._default_streams = ThreadIndex(), _Current(), {}
        return self

    @abc.abstractmethod
    def device_count(self) -> int:
        """How many devices there are now. It should not start a driver."""

    @abc.abstractmethod
    def info(self, index: int) -> DeviceInfo:
        """A device's properties. The result is cached."""

    @abc.abstractmethod
    def allocate(self, index: int, nbytes: int) -> Any:
        """A handle of any type to `nbytes` of memory. Raises MemoryError if there is no room."""

    @abc.abstractmethod
    def free(self, index: int, handle: Any, nbytes: int) -> None:
        """Free what `allocate` gave. No queued work uses it. Any thread may call this."""

    @abc.abstractmethod
    def copy(self, dst: Span, src: Span, stream: Stream) -> None:
        """Queue a copy on `stream`. The ends do not overlap, and outlive the work."""

    def can_copy(self, dst: Place, src: Place) -> bool:
        """Whether `copy` takes this pair. Other pairs go through pinned memory."""
        devices = {place for place in (dst, src) if not place.is_host}
        return len(devices) == 1 and devices.pop().kind == self.kind

    def address(self, handle: Any) -> int:
        """That of a handle's first byte, where the back end is `addressable`."""
        raise self._unsupported("addresses")

    def tensor(self, index: int, handle: Any, offset: int, nbytes: int) -> torch.Tensor:
        """A flat uint8 tensor on the range, with a storage object of its own."""
        raise self._unsupported("tensors")

    def torch_device(self, index: int) -> torch.device:
        """The device that this back end's tensors report."""
        import torch

        if not self.host_visible:
            raise self._unsupported("tensors")
        return torch.device("cpu")

    def usage(self, index: int) -> Usage:
        """The device's free and total bytes, over all processes."""
        raise self._unsupported("a query for free memory")

    def reserve_range(self, index: int, nbytes: int) -> AddressRange:
        """Addresses with no pages yet: for sparse Buffers, `max_nbytes`, sleep, and the pool."""
        raise self._unsupported("max_nbytes or sparse Buffers, which need virtual memory")

    def pin(self, address: int, nbytes: int) -> None:
        """Register host memory with the driver, or raise."""
        raise self._unsupported("pinned memory")

    def unpin(self, address: int, nbytes: int) -> None:
        """Undo `pin`."""
        raise self._unsupported("pinned memory")

    def start(self, index: int) -> None:
        """Start the driver now."""
        self.info(index)

    def started(self, index: int) -> bool:
        """Whether the driver is running."""
        return True

    def capturing(self) -> bool:
        """Whether this thread's work is being captured into a graph."""
        return False

    def current_device(self) -> int:
        """The index of this thread's current device."""
        return self._index.get()

    def set_device(self, index: int) -> None:
        """Make a device current for this thread."""
        self._index.set(index)
        choice.note_index(self.kind, index)

    def use_device(self, index: int) -> AbstractContextManager[None]:
        """A scope in which a device is current."""

        def switch(undo: Undo) -> None:
            undo.add(self.set_device, self.current_device())
            self.set_device(index)

        return Scope(switch)

    def new_stream(self, index: int, priority: int) -> Stream:
        """A new queue of work. By default work is done before its call returns."""
        return ImmediateStream(self, Place(self.kind, index), priority)

    def default_stream(self, index: int) -> Stream:
        """The stream that is current until another is chosen."""
        streams = self._default_streams
        return streams.get(index) or streams.setdefault(index, self.new_stream(index, 0))

    def current_stream(self, index: int) -> Stream:
        """This thread's current stream on a device."""
        return self._current.streams.get(index) or self.default_stream(index)

    def use_stream(self, stream: Stream) -> AbstractContextManager[None]:
        """A scope in which a stream and its device are current."""

        def switch(undo: Undo) -> None:
            index, streams = stream.place.index or 0, self._current.streams
            undo.enter(self.use_device(index))
            undo.add(streams.update, {index: self.current_stream(index)})
            streams[index] = stream

        return Scope(switch)

    def synchronize(self, index: int) -> None:
        """Wait for all work on a device. Override it along with `new_stream`."""
        self.default_stream(index).synchronize()

    def _page_source(self, cached: bool) -> Pages | None:
        """What a pool draws on natively, in place of `allocate` and `free`."""
        return None

    def _reserve_for_pool(self, index: int, nbytes: int) -> AddressRange:
        """Its blocks must serve all that those from `allocate` do."""
        return self.reserve_range(index, nbytes)

    def _unseen_streams(self, index: int) -> list[Stream]:
        """Those that may be at work on a block without having been recorded on it."""
        return []

    def _unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"the {self.kind} back end does not support {what}")


def register_backend(backend: Backend | type[Backend]) -> None:
    """Add a kind of device, before or after `init`: `memory.register_backend(MyBackend)`.

    A class is instantiated when its kind is first used.
    """
    cls: Callable[..., object] = backend if isinstance(backend, type) else type(backend)
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise InvalidTypeError(f"expected a Backend or a subclass of it, got {backend!r}")
    kind = getattr(backend, "kind", None)
    if not isinstance(kind, str) or not re.fullmatch("[a-z][a-z0-9_]*", kind):
        raise InvalidValueError(f"a back end's kind must be a lower-case name, got {kind!r}")
    if backend.alignment < 64 or backend.alignment & (backend.alignment - 1):
        raise InvalidValueError(f"alignment must be a power of 2 from 64, got {backend.alignment}")
    reserved = kind in kinds.BUILT_IN or kind in kinds.ALIASES
    if reserved or kinds.registered.setdefault(kind, backend) is not backend:
        raise InvalidValueError(f"the kind {kind!r} already has a back end")
    forget_cached()
