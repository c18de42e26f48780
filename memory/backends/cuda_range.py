"""CUDA's virtual memory: device addresses that stay the same while their pages come and go."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint64

import torch

from memory._errors import BackendError, UnsupportedError
from memory.backends.cuda_runtime import beside_captures
from memory.backends.torch_cap import TorchCap
from memory.interface.signals import scope, uninterrupted

_INVALID_VALUE, _NO_MEMORY, _NOT_SUPPORTED = 1, 2, 801
_PINNED = _ON_DEVICE = 1  # CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_LOCATION_TYPE_DEVICE
_READ_WRITE = 3


class _Properties(ctypes.Structure):  # CUmemAllocationProp
    _fields_ = (
        *((name, c_int) for name in ("type", "handle_types", "location_type", "device")),
        ("windows_only", ctypes.c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):  # CUmemAccessDesc
    _fields_ = tuple((name, c_int) for name in ("location_type", "device", "flags"))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *args: object, no_room: tuple[int, ...] = (_NO_MEMORY,)) -> None:
    """Each int is passed as 64 bits."""
    code = getattr(_driver(), name)(*(c_uint64(a) if isinstance(a, int) else a for a in args))
    if code == _NOT_SUPPORTED:
        raise UnsupportedError(f"max_nbytes needs virtual memory, and this driver refuses {name}")
    if code:
        raise (MemoryError if code in no_room else BackendError)(f"{name} failed with error {code}")


class CudaRange:
    """An AddressRange. Its pages share a limit with torch's segments, which `cap` sees to."""

    @uninterrupted
    def __init__(self, index: int, nbytes: int, cap: TorchCap) -> None:
        self.address = self.committed = 0
        self.index, self._cap, self._pid = index, cap, os.getpid()
        self._properties = _Properties(_PINNED, 0, _ON_DEVICE, index)
        self._starts: list[int] = []  # of its mappings, which can only be unmapped whole
        granule, address = c_size_t(), c_uint64()
        with self._in_context():
            _call("cuMemGetAllocationGranularity", byref(granule), byref(self._properties), 0)
            self._granule = granule.value
            self._size = self._whole(nbytes or 1)
            too_large = (_NO_MEMORY, _INVALID_VALUE)
            _call("cuMemAddressReserve", byref(address), self._size, 0, 0, 0, no_room=too_large)
        self.address = address.value

    def _whole(self, nbytes: int) -> int:
        return nbytes + -nbytes % self._granule

    @scope
    def _in_context(self) -> Iterator[None]:
        with torch.cuda.device(self.index), beside_captures():
            # The driver needs the context current, and only a call of the runtime makes it so.
            torch.cuda.mem_get_info(self.index)
            yield

    @uninterrupted
    def commit(self, nbytes: int) -> None:
        start, size = self.address + self.committed, self._whole(nbytes) - self.committed
        if size <= 0:
            return
        if not self._cap.has_room_for(size):
            raise MemoryError(f"torch's segments leave no {size} bytes under the limit")
        pages, access = c_uint64(), _Access(_ON_DEVICE, self.index, _READ_WRITE)
        with self._in_context():
            _call("cuMemCreate", byref(pages), size, byref(self._properties), 0)
            try:
                _call("cuMemMap", start, size, 0, pages, 0)
            finally:
                _call("cuMemRelease", pages)  # they last for as long as they are mapped
            try:
                _call("cuMemSetAccess", start, size, byref(access), 1)
            except BaseException:
                _call("cuMemUnmap", start, size)
                raise
        self._starts.append(self.committed)
        self.committed += size
        self._cap.add_outside(size)

    @uninterrupted
    def decommit(self, keep: int) -> None:
        if not self._starts or self._starts[-1] < keep:
            return
        before = self.committed
        try:
            with self._in_context():
                while self._starts and (start := self._starts[-1]) >= keep:
                    _call("cuMemUnmap", self.address + start, self.committed - start)
                    self.committed = self._starts.pop()
        finally:
            self._cap.add_outside(self.committed - before)

    @uninterrupted
    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.address and not finalizing() and self._pid == os.getpid():
            self.decommit(0)
            _call("cuMemAddressFree", self.address, self._size)
