"""What CUDA and ROCm have beyond torch's other devices."""

from __future__ import annotations

import functools
import warnings
from typing import Any, cast

import torch

from memory import _torch_private
from memory._errors import BackendError
from memory._native.devices import RawStream
from memory._native.signals import Ignoring
from memory.backends import pending
from memory.backends.all_streams import AllStreams, UnknownStreams
from memory.backends.cuda_count import count_without_driver
from memory.backends.cuda_exports import CudaExports, bytes_at
from memory.backends.cuda_range import CudaRange
from memory.backends.cuda_runtime import beside_captures, runtime
from memory.backends.torch_cache import TorchCache
from memory.backends.torch_device import TorchBackend
from memory.backends.vendors import Vendor
from memory.interface.backend import AddressRange, Span
from memory.interface.streams import Stream

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
# cudaErrorMemoryAllocation, and cudaErrorOperatingSystem, which comes when too much is locked.
_NO_ROOM = (2, 304)
_EXPANDABLE_PAGE = 20 << 20  # a free block may share one with a neighbour at either end
_RING = 32  # the streams that torch has of each priority


class CudaCache(TorchCache):
    def name(self) -> str:
        is_built = self.backend.vendor.is_built()
        return str(self.module.get_allocator_backend()) if is_built else "native"

    def usable_strategy(self, wanted: str) -> str:
        if wanted == "torch" or self.name() != "cudaMallocAsync":
            return wanted
        warnings.warn(
            f"cuda takes the strategy 'torch' in place of {wanted!r}: torch's cudaMallocAsync "
            "allocator rejects a tensor that is part of a larger allocation",
            RuntimeWarning,
            stacklevel=1,
        )
        return "torch"

    def seems_to_have_devices(self) -> bool:
        is_started: bool = self.backend.is_initialized()
        return is_started or _torch_private.count_cuda_devices_without_driver() > 0

    def _releasable(self, index: int) -> int:
        """A graph keeps its private pool, however free its segments are."""
        if self.name() != "native" or not self.backend.vendor.is_built():
            return super()._releasable(index)
        total = 0
        for segment in self.module.memory_snapshot():
            if segment["device"] != index or any(segment["segment_pool_id"]):
                continue
            if not segment["active_size"]:
                total += segment["total_size"]
            elif segment["is_expandable"]:
                free = [each["size"] for each in segment["blocks"] if each["state"] == "inactive"]
                total += sum(max(size - 2 * _EXPANDABLE_PAGE, 0) for size in free)
        return total

    def empty(self, index: int) -> int:
        backend = self.backend
        if backend.vendor.is_built() and backend.started(index) and not backend.capturing():
            with backend.use_device(index):
                self.module.ipc_collect()  # blocks that other processes have finished with
        return super().empty(index)


class CudaBackend(TorchBackend):
    can_pin = True
    _exports = CudaExports()
    cache_type = CudaCache

    def __init__(self, vendor: Vendor) -> None:
        super().__init__(vendor)
        self._rings: dict[int, list[RawStream]] = {}
        self._unions: dict[tuple[int, bool], AllStreams] = {}
        self._unknown: dict[int, UnknownStreams] = {}

    def device_count(self) -> int:
        if (
            self.is_initialized()
            or self.lost_in_fork
            or torch.version.hip
            or not self.vendor.is_built()
        ):
            return super().device_count()
        return count_without_driver()

    def synchronize(self, index: int) -> None:
        unknown = self._unknown.get(index)
        ticket = unknown.last_ticket if unknown else 0
        super().synchronize(index)
        if unknown is not None:
            unknown.passed = max(unknown.passed, ticket)

    def _flat_bytes(self, handle: Any, offset: int, nbytes: int) -> torch.Tensor:
        if isinstance(handle, CudaRange):
            return bytes_at(
                self.torch_device(handle.index), handle.address + offset, nbytes, handle
            )
        return super()._flat_bytes(handle, offset, nbytes)

    def copy(self, dst: Span, src: Span, stream: Stream) -> None:
        between = dst.place.kind == src.place.kind and dst.place is not src.place
        if between and any(isinstance(end.handle, CudaRange) for end in (dst, src)):
            # It is mapped on its own device alone, and torch's copy takes no account of that.
            raw: RawStream = stream._raw  # type: ignore[attr-defined]
            dst_index, src_index = dst.place.index or 0, src.place.index or 0
            return raw.copy_between(dst.address, dst_index, src.address, src_index, src.nbytes)
        super().copy(dst, src, stream)

    def unknown_streams(self, index: int) -> UnknownStreams:
        known = cast(AllStreams, self.all_streams(index, often=False))
        return self._unknown.setdefault(index, UnknownStreams(known))

    def reserve_range(self, index: int, nbytes: int) -> AddressRange:
        if torch.version.hip or runtime() is None:
            return super().reserve_range(index, nbytes)
        if index in self._unknown:  # so that the ranges which wait for those do not pile up
            self._unknown[index]._catch_up()
            pending.poll()
        return CudaRange(self, index, nbytes, self.cache.cap(index))

    def _reserve_for_pool(self, index: int, nbytes: int) -> AddressRange:
        """torch's copy to another device fails on virtual memory, unless that device is given
        access. Where one cannot be, the pool takes whole segments."""
        if torch.version.hip or runtime() is None:
            return super().reserve_range(index, nbytes)
        peers = [each for each in range(self.device_count()) if each != index]
        if not all(self.module.can_device_access_peer(each, index) for each in peers):
            raise self._unsupported("a pool on virtual memory beside a device that is no peer")
        return CudaRange(self, index, nbytes, self.cache.cap(index), peers)

    def pin(self, address: int, nbytes: int) -> None:
        self._register("cudaHostRegister", address, nbytes, _PORTABLE)

    def unpin(self, address: int, nbytes: int) -> None:
        self._register("cudaHostUnregister", address)

    def _register(self, call: str, *args: int) -> None:
        """It needs a context, but any will do, so it makes none if there is one."""
        candidates = [self.current_device(), *range(self.device_count())]
        index = next(filter(self.started, candidates), candidates[0])
        with self.use_device(index), beside_captures():
            code = int(getattr(self.module.cudart(), call)(*args))
            if not code:
                return
            # The runtime keeps the error, and would blame the user's next kernel for it.
            if calls := runtime():
                calls.clear_error()
            else:
                with Ignoring(RuntimeError):
                    torch.ones(1, device=self.torch_device(index))
        error = MemoryError if code in _NO_ROOM else BackendError
        raise error(f"{call}{args} failed with error {code}")

    def raw_stream(self, index: int, handle: int) -> RawStream | None:
        calls = runtime()
        return calls and RawStream(calls, index, handle)

    def all_streams(self, index: int, often: bool) -> Stream | None:
        if (index, often) not in self._unions and runtime() is not None:
            streams = functools.partial(self._ring_streams, index)
            self._unions.setdefault((index, often), AllStreams(self, index, streams, 10 * often))
        return self._unions.get((index, often))

    def _ring_streams(self, index: int) -> list[RawStream]:
        if index not in self._rings:
            with self.use_device(index):
                least, greatest = self.module.Stream.priority_range()
                # Whole turns, which leave each ring where it was. Two, in case another thread is
                # taking streams too.
                handles = {0} | {
                    self.module.Stream(priority=priority).cuda_stream
                    for priority in range(greatest, least + 1)
                    for _ in range(2 * _RING)
                }
            self._rings[index] = [raw for h in handles if (raw := self.raw_stream(index, h))]
        return self._rings[index]
