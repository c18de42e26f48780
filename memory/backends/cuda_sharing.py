"""Sending tensors to other processes, when they lie inside an allocation from torch."""

from __future__ import annotations

import functools
from typing import Any

import torch

from memory import _torch_private
from memory._errors import UnsupportedError
from memory._native.handles import locate


class _Exporter:
    def __init__(self, address: int, nbytes: int, holder: object) -> None:
        self.holder = holder
        self.__cuda_array_interface__ = {
            "version": 2,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }


def bytes_at(device: torch.device, address: int, nbytes: int, holder: object) -> torch.Tensor:
    """A flat tensor on device memory. Its data pointer keeps `holder`, wherever torch moves it."""
    with torch.inference_mode(False), _torch_private.without_modes():
        return torch.as_tensor(_Exporter(address, nbytes, holder), device=device)


@functools.cache
def enable_sharing() -> None:
    """torch shares only a pointer that its allocator gave out, and has no registration point."""
    _torch_private.wrap_cuda_sharing(_share)


def _share(storage: torch.UntypedStorage, original: Any) -> tuple[Any, ...]:
    """The segment is shared in its place, with an offset and a size that select the storage."""
    lease = None
    if storage.device.type == "cuda" and storage.nbytes():
        lease = locate(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
    if lease is None:
        return tuple(original(storage))
    if not isinstance(handle := lease.owner.handle, torch.Tensor):
        raise UnsupportedError(
            "a tensor on a Buffer with max_nbytes cannot be sent to another process, since CUDA's "
            "IPC does not cover virtual memory; send its clone()"
        )
    segment = handle.untyped_storage()
    # torch keeps this pointer, and so the block, until the receiver has let go.
    stand_in = bytes_at(
        storage.device, segment.data_ptr(), segment.nbytes(), lease
    ).untyped_storage()
    device, ipc_handle, _, offset, *rest = original(stand_in)
    vars(storage).setdefault("_memory_sent", []).append(stand_in)
    offset += storage.data_ptr() - segment.data_ptr()
    return (device, ipc_handle, storage.nbytes(), offset, *rest)
