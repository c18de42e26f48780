"""Sharing a tensor in a job that spills. torch would copy it to RAM that no limit can refuse."""

from __future__ import annotations

from typing import TYPE_CHECKING

from memory import _torch_private
from memory._errors import out_of_memory
from memory._native import spill
from memory._native.leases import Lease
from memory._native.operands import move_bytes
from memory.allocators.facade import standard_facade
from memory.interface.place import DISK
from memory.interface.sizes import format_size

if TYPE_CHECKING:
    import torch


def move_unless_it_fits(storage: torch.UntypedStorage) -> Lease | None:
    """Moves it to the place `disk`, if the job spills and has no room for a copy."""
    if storage.device.type != "cpu" or not spill.would_spill(nbytes := storage.nbytes()):
        return None
    if storage.is_shared() or (facade := standard_facade()) is None:
        return None
    if not _torch_private.can_swap_storages():
        raise out_of_memory(
            f"cpu out of memory. Sharing a tensor of {format_size(nbytes)} would take the job past "
            "its limit. torch 2.12 and later can share it on a file.",
            "limit",
        )
    lease = facade.alloc(DISK, nbytes, None)._lease()
    move_bytes(lease.address, storage.data_ptr(), nbytes)
    move_storage(storage, lease.storage(0, nbytes))
    return lease


def move_storage(storage: torch.UntypedStorage, copy: torch.UntypedStorage) -> None:
    """All tensors on the storage are on the copy from now on, as torch's own sharing has it."""
    _torch_private.swap_storages(storage, copy)
    if not copy.resizable():  # an array may point at the old bytes
        vars(storage)["_memory_moved_from"] = copy
