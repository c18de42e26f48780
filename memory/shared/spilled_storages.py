"""Sharing in a job that spills: on `shared` while that has room, and otherwise on `disk`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from memory import _torch_private
from memory._errors import out_of_memory
from memory._native import spill
from memory._native.leases import Lease
from memory._native.operands import move_bytes
from memory.allocators.facade import standard_facade
from memory.interface.place import DISK, SHARED, Place
from memory.interface.sizes import format_size

if TYPE_CHECKING:
    import torch


def place_with_room(nbytes: int, lasts: bool) -> Place:
    """For a block that would be on `shared`."""
    if not spill.would_spill(nbytes, lasts):
        return SHARED
    spill.note_on_disk(nbytes)
    return DISK


def move_if_spilling(storage: torch.UntypedStorage) -> Lease | None:
    """torch would copy it to shared RAM, which no limit can refuse. None leaves it to torch."""
    if storage.device.type != "cpu" or not spill.may_spill(nbytes := storage.nbytes()):
        return None
    if storage.is_shared() or (facade := standard_facade()) is None:
        return None
    if not _torch_private.can_swap_storages():
        if spill.would_spill(nbytes, False):
            raise out_of_memory(
                f"cpu out of memory. Sharing a tensor of {format_size(nbytes)} would take the job "
                "past its limit. torch 2.12 and later can share it on a file.",
                "limit",
            )
        return None
    # One that is in RAM gives that back.
    place = place_with_room(nbytes, lasts=spill.is_spilled(storage.data_ptr()))
    lease = facade.alloc(place, nbytes, None)._lease()
    # Such a one outlives its sender under torch's strategy `file_system`, by going to torch's RAM.
    lease.is_batch = place is SHARED
    move_bytes(lease.address, storage.data_ptr(), nbytes)
    move_storage(storage, lease.storage(0, nbytes))
    return lease


def move_storage(storage: torch.UntypedStorage, copy: torch.UntypedStorage) -> None:
    """All tensors on the storage are on the copy from now on, as torch's own sharing has it."""
    _torch_private.swap_storages(storage, copy)
    if not copy.resizable():  # an array may point at the old bytes
        vars(storage)["_memory_moved_from"] = copy
