"""DeviceContext: a device, a stream and their allocators."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Self

import memory
from device_contexts._calls import ContextBase

if TYPE_CHECKING:
    import torch

_TOOLKITS = {"nvidia": "CUDA Toolkit", "amd": "ROCm Toolkit", "intel": "Intel Toolkit"}


class DeviceContext(ContextBase, memory.Scope["DeviceContext"]):
    """All that code needs to work on one place. `with ctx:` makes its device and stream current.

    Example: `x = device_contexts.get().empty((8, 8), torch.float16)`.
    """

    place: memory.Place  # its device
    stream: memory.Stream  # the one that its tensors and Buffers are for
    allocator: memory.Allocator  # the allocator of `place`
    host_allocator: memory.Allocator  # the allocator of `cpu`
    pinned_allocator: memory.Allocator  # the allocator of `pinned`
    _per_thread = True

    def __init__(self, parts: memory.ContextParts) -> None:
        self.place, self.stream, self.allocator = parts.place, parts.stream, parts.allocator
        self.host_allocator, self.pinned_allocator = parts.host_allocator, parts.pinned_allocator
        self._backend, self._index = parts.backend, parts.place.index or 0
        self._block_stream = None if self.place.is_host else self.stream
        ask_backend = functools.partial(parts.backend.current_stream, self._index)
        super().__init__(self.place, self._block_stream, parts.current_stream or ask_backend)

    @property
    def device(self) -> torch.device:
        """Where this context's tensors say they are."""
        return self._backend.torch_device(self._index)

    @property
    def info(self) -> memory.DeviceInfo:
        """The device's properties."""
        return memory.device_info(self.place)

    def buffer(
        self,
        nbytes: int = 0,
        *,
        tag: str | None = None,
        max_nbytes: int | None = None,
        sparse: bool = False,
    ) -> memory.Buffer:
        """A Buffer for this context's stream. With `max_nbytes` it grows in place."""
        buffer = memory.Buffer(
            self.place,
            nbytes,
            stream=self._block_stream,
            tag=tag,
            max_nbytes=max_nbytes,
            sparse=sparse,
        )
        if self._block_stream is not None and self.current_stream() is not self.stream:
            buffer.span()  # which makes it safe on the current stream too
        return buffer

    def new_stream(self, priority: int = 0) -> memory.Stream:
        """Another stream on this device. A lower priority is more urgent."""
        if isinstance(priority, bool) or not isinstance(priority, int):
            raise memory.InvalidTypeError(
                f"a stream's priority must be an integer, got {priority!r}"
            )
        return self._backend.new_stream(self._index, priority)

    def synchronize(self) -> None:
        """Wait for the work on every stream of this device."""
        self._backend.synchronize(self._index)
        self.stream.synchronize()  # which also lets go of what waited for that work

    def empty_cache(self) -> int:
        """Give this place's cache back, and say how many bytes."""
        return memory.release(self.place)

    def summary(self) -> str:
        """A line for the start-up log, with the name, the memory and the toolkit."""
        device = self.info
        parts = [f"{self.place}: {device.name.rstrip('.')}"]
        if device.total_memory is not None:
            parts.append(f"Memory: {device.total_memory / 2**30:.3f} GiB")
        if device.capability is not None:
            parts.append("Compute capability: {}.{}".format(*device.capability))
        else:
            parts.append(f"Architecture: {device.architecture}")
        if device.toolkit:
            parts.append(f"{_TOOLKITS.get(device.vendor, 'Toolkit')}: {device.toolkit}")
        return ". ".join(parts) + "."

    def _open(self, undo: memory.Undo) -> Self:
        undo.enter(memory.use(self.place))
        undo.enter(self.stream.kept_in_capture())
        return self

    def __repr__(self) -> str:
        return f"<DeviceContext of {self.place}>"
