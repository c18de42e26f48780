"""CUDA's virtual memory: device addresses that stay the same while their pages come and go."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence

import torch

from memory._native.virtual_memory import CALLS, VirtualMemory
from memory.backends.cuda_runtime import beside_captures
from memory.backends.torch_cache import TorchCap
from memory.interface.backend import Backend
from memory.interface.signals import destructor

_WORTH_ASKING = 64 << 20  # a larger commit first asks what is free, and does not fill the device


@functools.cache
def _driver_functions() -> dict[str, int]:
    driver = ctypes.CDLL("libcuda.so.1")
    return {name: ctypes.cast(driver[name], ctypes.c_void_p).value or 0 for name in CALLS}


class CudaRange(VirtualMemory):
    """An AddressRange. Its pages share a limit with torch's segments, which `cap` sees to."""

    def __init__(
        self, backend: Backend, index: int, nbytes: int, cap: TorchCap, peers: Sequence[int] = ()
    ) -> None:
        super().__init__(index, _driver_functions(), peers)
        self._backend, self._cap, self._pid = backend, cap, os.getpid()
        with backend.use_device(index), beside_captures():
            # The driver needs the context current, and only a call of the runtime makes it so.
            torch.cuda.mem_get_info(index)
            self.reserve(nbytes)
        cap.outside.add(self)

    def commit(self, offset: int, nbytes: int) -> None:
        if not self._cap.has_room_for(nbytes):
            raise MemoryError(f"torch's segments leave no {nbytes} bytes under the limit")
        if nbytes > _WORTH_ASKING and nbytes > self._backend.usage(self.index).free:
            raise MemoryError(f"cuda:{self.index} has no {nbytes} bytes free")
        try:
            self.map(offset, nbytes)
        finally:
            self._cap.follow_outside()

    def decommit(self, offset: int, nbytes: int) -> None:
        if self._pid == os.getpid():
            try:
                self.unmap(offset, nbytes)
            finally:
                self._cap.follow_outside()

    @destructor
    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and getattr(self, "_pid", None) == os.getpid():
            if self.address:
                self.release()
            self._cap.follow_outside()
