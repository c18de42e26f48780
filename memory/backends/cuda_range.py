"""CUDA's virtual memory: device addresses that stay the same while their pages come and go."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable

import torch

from memory._native.signals import Undo
from memory._native.virtual_memory import VirtualMemory
from memory.backends.cuda_runtime import beside_captures
from memory.backends.torch_cache import TorchCap
from memory.interface.backend import Backend
from memory.interface.signals import Scope, destructor


@functools.cache
def _driver_function(name: str) -> int:
    return ctypes.cast(ctypes.CDLL("libcuda.so.1")[name], ctypes.c_void_p).value or 0


class CudaRange(VirtualMemory):
    """An AddressRange. Its pages share a limit with torch's segments, which `cap` sees to."""

    def __init__(self, backend: Backend, index: int, nbytes: int, cap: TorchCap) -> None:
        super().__init__(index, _driver_function)
        self._backend, self._cap, self._pid = backend, cap, os.getpid()
        with Scope(self._enter_context):
            self.reserve(nbytes)

    def _enter_context(self, undo: Undo) -> None:
        undo.enter(self._backend.use_device(self.index))
        undo.enter(beside_captures())
        # The driver needs the context current, and only a call of the runtime makes it so.
        torch.cuda.mem_get_info(self.index)
        undo.add(lambda: self._cap.set_outside(self.address, self.committed))

    def commit(self, nbytes: int) -> None:
        if (size := self.whole_pages(nbytes) - self.committed) <= 0:
            return
        if not self._cap.has_room_for(size):
            raise MemoryError(f"torch's segments leave no {size} bytes under the limit")
        with Scope(self._enter_context):
            self.map_more(size)

    def decommit(self, keep: int) -> None:
        if keep < self.committed:
            with Scope(self._enter_context):
                self.unmap_beyond(keep)

    @destructor
    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.address and not finalizing() and self._pid == os.getpid():
            self.decommit(0)
            self.release()
