"""Every accelerator that torch drives: CUDA, ROCm, XPU, MPS and PrivateUse1."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from memory import _torch_private
from memory._errors import UnsupportedError
from memory._native.devices import CurrentStream, RawStream
from memory._native.handles import Lease, QueuedCopy, has_shim
from memory._native.pool import Untracked
from memory.backends import pending
from memory.backends.ordering import order_behind, record_current_stream
from memory.backends.record_stream import see_record_stream
from memory.backends.torch_cap import TorchCap
from memory.backends.torch_stream import OnlyStream, TorchStream
from memory.backends.torch_tensors import torch_bytes
from memory.backends.vendors import Vendor
from memory.interface.backend import Backend, Span
from memory.interface.place import Place
from memory.interface.records import DeviceInfo, Usage
from memory.interface.signals import LiveObjects, scope, start_thread
from memory.interface.streams import Stream

_opened: LiveObjects[TorchBackend] = LiveObjects()


class TorchBackend(Backend):
    """A handle is a flat byte tensor from torch's own allocator."""

    _has_torch_stats = True
    _started_before_fork = False

    def __init__(self, vendor: Vendor) -> None:
        self.vendor, self.kind = vendor, vendor.kind
        self.addressable = vendor.addressable
        self._c10_device_type = vendor.c10_device_type if vendor.is_built() else -1
        # Without addresses a part of a segment cannot have a storage, and so a life, of its own.
        self.strategies = ("torch", "pool", "direct") if vendor.addressable else ("torch",)
        self.module: Any = getattr(torch, vendor.kind, None)
        self._streams: dict[tuple[int, int], Stream] = {}
        self._current_streams: dict[int, CurrentStream] = {}
        self._caps: dict[int, TorchCap] = {}
        _opened.add(self)

    def device_count(self) -> int:
        return 0 if self.module is None else int(self.module.device_count())

    def info(self, index: int) -> DeviceInfo:
        return DeviceInfo(place=Place(self.kind, index), **self.vendor.describe(self.module, index))

    def usage(self, index: int) -> Usage:
        with self._asking("a query for free memory"):
            return self.vendor.usage(self.module, index)

    def torch_device(self, index: int) -> torch.device:
        return torch.device(self.kind, index)

    def allocate(self, index: int, nbytes: int) -> torch.Tensor:
        if nbytes >= 2**63:  # by rounding
            raise MemoryError(f"torch cannot be asked for {nbytes} bytes")
        self._load_shim()
        with Untracked():
            return torch_bytes(self.torch_device(index), nbytes)

    def _load_shim(self) -> None:
        """With the first context or segment, since `current_stream` never loads it."""
        if self._c10_device_type >= 0:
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

    def start(self, index: int) -> None:
        self.allocate(index, 1)

    def _initialized(self) -> bool:
        return self.vendor.streams and self.module is not None and self.module.is_initialized()

    def started(self, index: int) -> bool:
        if not self.vendor.streams:
            return True
        return self._initialized() and self.vendor.has_context(index)

    def capturing(self) -> bool:
        query = getattr(self.module, "is_current_stream_capturing", None)  # XPU: from torch 2.11
        return query is not None and self.started(self.current_device()) and bool(query())

    def current_device(self) -> int:
        # Asking torch would start the driver, or fail in a child forked after it started.
        return int(self.module.current_device()) if self._initialized() else self._index.get()

    def _index_reader(self) -> Callable[[], int]:
        return _torch_private.device_index_reader(self.kind) or self.current_device

    def set_device(self, index: int) -> None:
        if self.vendor.streams:
            self.module.set_device(index)

    @scope
    def use_device(self, index: int) -> Iterator[None]:
        # torch's guard goes back without making a context on the device it left.
        with self.module.device(index) if self.vendor.streams else contextlib.nullcontext():
            yield

    def _wrap_torch_stream(self, native: Any) -> Stream:
        if not self.vendor.streams:
            return self.default_stream(native.device_index)
        index, number = key = (native.device_index, native.stream_id)
        if key not in self._streams:
            if not isinstance(native, self.module.Stream):  # a plain torch.Stream
                native = self.module.Stream(
                    stream_id=number, device_index=index, device_type=native.device_type
                )
            handle = self.vendor.stream_handle(native) if self.vendor.is_built() else None
            raw = None if handle is None else self._raw_stream(index, handle)
            place = Place(self.kind, index)
            self._streams.setdefault(key, TorchStream(self, place, native, handle, raw))
        return self._streams[key]

    def _raw_stream(self, index: int, handle: int) -> RawStream | None:
        return None

    def _note_unrecordable_export(self, lease: Lease) -> None:
        if not self.vendor.is_built():
            return
        see_record_stream()
        # torch.distributed records its streams past the dispatcher, and only on whole allocations.
        if (
            lease.torch_orders
            and torch.distributed.is_available()
            and torch.distributed.is_initialized()
        ):
            others = self._all_streams(lease.source.place.index or 0, often=False)
            if others is not None:
                lease.torch_orders = False
                lease.use_on(others)

    def _export_dlpack(
        self, tensor: Any, lease: Lease, copies: list[QueuedCopy], options: dict[str, Any]
    ) -> Any:
        own, current = lease.stream, self.current_stream(lease.source.place.index or 0)
        to_host = options.get("dl_device") not in (None, tensor.__dlpack_device__())
        is_copied = bool(options.get("copy") or to_host)
        if own is not None and (is_copied or options.get("stream") != -1):
            order_behind(own, lease.last_stream or own, None, blocks=False)
            for each in copies:
                order_behind(own, each.stream, each.event, blocks=False)
        ordered = self._order_dlpack_consumer(own, options)
        if own is None or self.capturing():
            return tensor.__dlpack__(**ordered)
        if not is_copied:
            self._note_dlpack_consumer(lease, options.get("stream"))
            return tensor.__dlpack__(**ordered)
        # torch makes the copy on the current stream, and the consumer has to follow that.
        order_behind(current, own, None, blocks=False)
        if to_host:  # torch would wait with the interpreter lock held
            current.synchronize()
        capsule = tensor.__dlpack__(**ordered)
        record_current_stream(lease)
        self._order_dlpack_consumer(current, options)
        return capsule

    def _note_dlpack_consumer(self, lease: Lease, given: int | None) -> None:
        """Keeps the block from reuse under the stream that a consumer has named."""
        record_current_stream(lease)

    def _order_dlpack_consumer(self, own: Stream | None, options: dict[str, Any]) -> dict[str, Any]:
        """torch puts the consumer behind the current stream."""
        if own is not None and options.get("stream") != -1 and not self.capturing():
            self.current_stream(own.place.index or 0).wait_stream(own)
        return options

    def new_stream(self, index: int, priority: int) -> Stream:
        if not self.vendor.streams:
            return self.default_stream(index)
        return self._wrap_torch_stream(self.module.Stream(device=index, priority=priority))

    def default_stream(self, index: int) -> Stream:
        if index not in self._default_streams:
            self._default_streams.setdefault(index, self._find_default_stream(index))
        return self._default_streams[index]

    def _find_default_stream(self, index: int) -> Stream:
        if not self.vendor.streams:
            return OnlyStream(self, Place(self.kind, index), self.module)
        self._load_shim()
        # XPU has no default_stream(). On any vendor it is the current one of a new thread.
        found = [self._ask_for_stream(index)]
        start_thread(lambda: found.append(self._ask_for_stream(index)), self.kind).join()
        return found[1]

    def current_stream(self, index: int) -> Stream:
        native = self._native_current_stream(index)
        return self.default_stream(index) if native is None else native.get()

    def _native_current_stream(self, index: int) -> CurrentStream | None:
        if index not in self._current_streams and self.vendor.streams:
            ask = functools.partial(self._ask_for_stream, index)
            self._current_streams.setdefault(
                index, CurrentStream(self._c10_device_type, index, ask)
            )
        return self._current_streams.get(index)

    def _ask_for_stream(self, index: int) -> Stream:
        # The first such question makes a context on whichever device is current.
        with contextlib.nullcontext() if self._streams else self.use_device(index):
            return self._wrap_torch_stream(self.module.current_stream(index))

    @scope
    def use_stream(self, stream: Stream) -> Iterator[None]:
        if not self.vendor.streams:
            yield
            return
        with self.module.device(stream.place.index), self.module.stream(stream.native):
            yield

    def synchronize(self, index: int) -> None:
        if self.vendor.streams:
            self.module.synchronize(index)
        elif wait := getattr(self.module, "synchronize", None):  # optional for PrivateUse1
            wait()

    def _total_memory(self, index: int) -> int | None:
        return self.info(index).total_memory  # which makes no context

    def _allocator_name(self) -> str:
        return "native"

    def _reports_tensors(self) -> bool:
        if (name := self._allocator_name()) != "native":
            raise UnsupportedError(
                f"install(devices=True) needs torch's own caching allocator on {self.kind}, which "
                f"has {name!r}"
            )
        return self.vendor.is_built()

    def _cap(self, index: int) -> TorchCap:
        return self._caps.setdefault(index, TorchCap(self, self.module, index))

    def _cap_torch(self, index: int, limit: int | None) -> bool:
        return self._cap(index).set(limit)

    def _torch_stat(self, index: int, stat: str, peak: bool) -> int:
        with self._asking(f"the {'peak of the ' if peak else ''}stat torch_{stat}"):
            return self.vendor.stat(self.module, index, stat, peak)

    def _reset_torch_peaks(self, index: int) -> None:
        if self._initialized():
            self.module.reset_peak_memory_stats(index)

    def _empty_upstream_cache(self, index: int) -> int:
        if not self.started(index) or self.capturing():
            return 0
        try:
            before = self._torch_stat(index, "reserved", False)
            with self.use_device(index):
                self.module.empty_cache()
            return max(before - self._torch_stat(index, "reserved", False), 0)
        except UnsupportedError:
            getattr(self.module, "empty_cache", lambda: None)()
            return 0

    @contextlib.contextmanager
    def _asking(self, what: str) -> Iterator[None]:
        try:
            yield
        except (AttributeError, RuntimeError) as error:
            raise UnsupportedError(f"{what} is unsupported on {self.kind}: {error}") from error


def _before_fork() -> None:
    for backend in _opened:
        backend._index.set(backend.current_device())
        backend._started_before_fork |= backend._initialized()


def _after_fork_in_child() -> None:
    for backend in _opened:
        backend._lost_in_fork = backend._started_before_fork
        if backend._lost_in_fork:
            pending.leave_to_parent(backend)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
