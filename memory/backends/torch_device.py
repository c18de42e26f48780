"""Every accelerator that torch drives: CUDA, ROCm, XPU, MPS and PrivateUse1."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

import torch

from memory import _torch_private
from memory._forks import no_fork
from memory._native.devices import CurrentStream, RawStream
from memory._native.signals import Undo
from memory._native.tensors import has_shim
from memory.backends import pending
from memory.backends.torch_cache import TorchCache, asking
from memory.backends.torch_exports import TorchExports
from memory.backends.torch_stream import OnlyStream, TorchStream
from memory.backends.torch_tensors import torch_bytes
from memory.backends.vendors import Vendor
from memory.interface.backend import Backend, Span
from memory.interface.place import Place
from memory.interface.records import DeviceInfo, Usage
from memory.interface.signals import LiveObjects, Scope, start_thread
from memory.interface.streams import Stream

_opened: LiveObjects[TorchBackend] = LiveObjects()


class TorchBackend(Backend):
    """A handle is a flat byte tensor from torch's own allocator."""

    _exports = TorchExports()
    cache_type = TorchCache
    _started_before_fork = False

    def __init__(self, vendor: Vendor) -> None:
        self.vendor, self.kind = vendor, vendor.kind
        self.addressable = vendor.addressable
        # The c10::DeviceType under which the shim can make its tensors, or -1.
        self.c10_device_type = vendor.c10_device_type if vendor.is_built() else -1
        # Without addresses a part of a segment cannot have a storage, and so a life, of its own.
        self.strategies = ("torch", "pool", "direct") if vendor.addressable else ("torch",)
        self.module: Any = getattr(torch, vendor.kind, None)
        self._streams: dict[tuple[int, int], Stream] = {}
        self._current_streams: dict[int, CurrentStream] = {}
        self._torch, self.cache = self, self.cache_type(self, self.module)
        _opened.add(self)

    def device_count(self) -> int:
        return 0 if self.module is None else int(self.module.device_count())

    def info(self, index: int) -> DeviceInfo:
        return DeviceInfo(place=Place(self.kind, index), **self.vendor.describe(self.module, index))

    def usage(self, index: int) -> Usage:
        with asking(self.kind, "a query for free memory"):
            return self.vendor.usage(self.module, index)

    def torch_device(self, index: int) -> torch.device:
        return torch.device(self.kind, index)

    def allocate(self, index: int, nbytes: int) -> torch.Tensor:
        if nbytes >= 2**63:  # by rounding
            raise MemoryError(f"torch cannot be asked for {nbytes} bytes")
        self._load_shim()
        with no_fork():
            from memory._native.pool import Untracked  # a table of another allocator does without

        with Untracked():
            return torch_bytes(self.torch_device(index), nbytes)

    def _load_shim(self) -> None:
        """With the first context or segment, since `current_stream` never loads it."""
        if self.c10_device_type >= 0:
            has_shim()

    def free(self, index: int, handle: torch.Tensor, nbytes: int) -> None:
        """It goes back to torch's cache with its handle."""

    def address(self, handle: torch.Tensor) -> int:
        return handle.data_ptr()

    def tensor(self, index: int, handle: torch.Tensor, offset: int, nbytes: int) -> torch.Tensor:
        flat = self._flat_bytes(handle, offset, nbytes)
        start = flat.storage_offset()
        storage = flat.untyped_storage()[start : start + nbytes]
        return torch.empty(0, dtype=torch.uint8, device=flat.device).set_(storage)

    def _flat_bytes(self, handle: Any, offset: int, nbytes: int) -> torch.Tensor:
        flat: torch.Tensor = handle.as_strided((nbytes,), (1,), handle.storage_offset() + offset)
        return flat

    def _bytes(self, span: Span) -> torch.Tensor:
        if span.place.is_host:
            return torch.frombuffer(span.memory(), dtype=torch.uint8)
        return self._flat_bytes(span.handle, span.offset, span.nbytes)

    def can_copy(self, dst: Place, src: Place) -> bool:
        return dst.kind == src.kind == self.kind or super().can_copy(dst, src)

    def copy(self, dst: Span, src: Span, stream: Stream) -> None:
        with stream, torch.inference_mode():
            self._bytes(dst).copy_(self._bytes(src), non_blocking=self.vendor.streams)

    def _unseen_streams(self, index: int) -> list[Stream]:
        streams = self.all_streams(index, often=False)
        return [] if streams is None else [streams]

    def start(self, index: int) -> None:
        self.allocate(index, 1)

    def is_initialized(self) -> bool:
        return self.vendor.streams and self.module is not None and self.module.is_initialized()

    def started(self, index: int) -> bool:
        if not self.vendor.streams:
            return True
        return self.is_initialized() and self.vendor.has_context(index)

    def capturing(self) -> bool:
        query = getattr(self.module, "is_current_stream_capturing", None)  # XPU: from torch 2.11
        return query is not None and self.started(self.current_device()) and bool(query())

    def current_device(self) -> int:
        # Asking torch would start the driver, or fail in a child forked after it started.
        return int(self.module.current_device()) if self.is_initialized() else self._index.get()

    def index_reader(self) -> Callable[[], int]:
        """`current_device` of a started driver, with no Python frame."""
        return _torch_private.device_index_reader(self.kind) or self.current_device

    def set_device(self, index: int) -> None:
        if self.vendor.streams:
            self.module.set_device(index)

    def use_device(self, index: int) -> AbstractContextManager[None]:
        def switch(undo: Undo) -> None:
            if self.vendor.streams:
                undo.add(self._repair_device, self.current_device())
                # torch's guard goes back without making a context on the device it left.
                undo.enter(self.module.device(index))

        return Scope(switch)

    def _repair_device(self, index: int) -> None:
        """After an interrupt inside torch's guard."""
        if self.current_device() != index:
            self.set_device(index)

    def wrap_stream(self, native: Any) -> Stream:
        """Our one object for a stream of torch's."""
        if not self.vendor.streams:
            return self.default_stream(native.device_index)
        index, number = key = (native.device_index, native.stream_id)
        if key not in self._streams:
            if not isinstance(native, self.module.Stream):  # a plain torch.Stream
                native = self.module.Stream(
                    stream_id=number, device_index=index, device_type=native.device_type
                )
            handle = self.vendor.stream_handle(native) if self.vendor.is_built() else None
            raw = None if handle is None else self.raw_stream(index, handle)
            place = Place(self.kind, index)
            self._streams.setdefault(key, TorchStream(self, place, native, handle, raw))
        return self._streams[key]

    def raw_stream(self, index: int, handle: int) -> RawStream | None:
        return None

    def all_streams(self, index: int, often: bool) -> Stream | None:
        """Stands for the streams that torch may use unseen. `often` trades delay for less work."""
        return None

    def streams(self) -> list[Stream]:
        """Those that we have seen."""
        return list(self._streams.copy().values())

    def new_stream(self, index: int, priority: int) -> Stream:
        if not self.vendor.streams:
            return self.default_stream(index)
        return self.wrap_stream(self.module.Stream(device=index, priority=priority))

    def default_stream(self, index: int) -> Stream:
        if index not in self._default_streams:
            self._default_streams.setdefault(index, self._find_default_stream(index))
        return self._default_streams[index]

    def _find_default_stream(self, index: int) -> Stream:
        if not self.vendor.streams:
            return OnlyStream(self, Place(self.kind, index), self.module)
        self._load_shim()
        # XPU has no default_stream(). On any vendor it is the current one of a new thread.
        self._ask_for_stream(index)  # here, where its error can be raised
        found: Future[Stream] = Future()

        def ask() -> None:
            try:
                found.set_result(self._ask_for_stream(index))
            except BaseException as error:
                found.set_exception(error)

        start_thread(threading.Thread(target=ask, name=self.kind, daemon=True))
        return found.result()

    def current_stream(self, index: int) -> Stream:
        native = self.stream_reader(index)
        return self.default_stream(index) if native is None else native.get()

    def stream_reader(self, index: int) -> CurrentStream | None:
        """What gives `current_stream` with no Python frame."""
        if index not in self._current_streams and self.vendor.streams:
            ask = functools.partial(self._ask_for_stream, index)
            self._current_streams.setdefault(index, CurrentStream(self.c10_device_type, index, ask))
        return self._current_streams.get(index)

    def _ask_for_stream(self, index: int) -> Stream:
        # The first such question makes a context on whichever device is current.
        with contextlib.nullcontext() if self._streams else self.use_device(index):
            return self.wrap_stream(self.module.current_stream(index))

    def use_stream(self, stream: Stream) -> AbstractContextManager[None]:
        def switch(undo: Undo) -> None:
            if self.vendor.streams:
                undo.enter(self.use_device(index := stream.place.index or 0))
                undo.add(self._repair_stream, self.current_stream(index))
                undo.enter(self.module.stream(stream.native))

        return Scope(switch)

    def _repair_stream(self, stream: Stream) -> None:
        if self.current_stream(stream.place.index or 0) is not stream:
            self.module.stream(stream.native).__enter__()

    def synchronize(self, index: int) -> None:
        if self.vendor.streams:
            self.module.synchronize(index)
        elif wait := getattr(self.module, "synchronize", None):  # optional for PrivateUse1
            wait()


def _before_fork() -> None:
    for backend in _opened:
        backend._index.set(backend.current_device())
        backend._started_before_fork |= backend.is_initialized()


def _after_fork_in_child() -> None:
    for backend in _opened:
        backend.lost_in_fork = backend._started_before_fork
        if backend.lost_in_fork:
            pending.leave_to_parent(backend)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
