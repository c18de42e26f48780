"""Has multiprocessing send the handles and tensors of `shared` and `disk` by reference."""

from __future__ import annotations

import functools
import io
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing import util
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from memory import _patches
from memory._errors import StateError
from memory._importing import when_imported
from memory._native.handles import Allocation, Handle, View, handle_at
from memory._native.leases import Lease
from memory._native.shared import Hold, has_unread_messages
from memory.interface.buffer import Buffer
from memory.interface.place import DISK, SHARED, Place
from memory.shared import queued_handles, sharing, spilled_storages

if TYPE_CHECKING:
    import torch

Reduced = tuple[Any, ...]
_SECONDS_FOR_READERS = 5


@functools.cache
def enable() -> None:
    """For when a process first uses the place."""
    _register(Allocation, functools.partial(_reduce_handle, rebuild_allocation))
    _register(View, functools.partial(_reduce_handle, rebuild_view))
    _register(Buffer, _reduce_buffer)
    when_imported("torch", _register_storages)  # after torch, which would replace ours
    exit_wait.arm()
    util.register_after_fork(exit_wait, _ExitWait.arm)


def _register(cls: type, by_reference: Callable[[Any], Reduced | None]) -> None:
    """What is not on the place goes the way that it did."""
    before = ForkingPickler(io.BytesIO()).dispatch_table.get(cls)

    def reduce(value: Any) -> Any:
        return by_reference(value) or (before(value) if before else value.__reduce_ex__(4))

    vars(reduce)["otherwise"] = before
    ForkingPickler.register(cls, reduce)


def _register_storages() -> None:
    import torch

    _register(torch.UntypedStorage, _reduce_storage)
    _register(torch.Tensor, _reduce_tensor)
    # torch would move such a storage off its block.
    _patches.IS_SHARED.apply(lambda original, self: bool(_lease_under(self)) or original(self))
    _patches.SHARE_MEMORY.apply(
        lambda original, self: self if _lease_for_sharing(self) else original(self)
    )


def _lease_for_sharing(storage: torch.UntypedStorage) -> Lease | None:
    """None leaves it to torch, which copies it to shared RAM."""
    return _lease_under(storage) or spilled_storages.move_if_spilling(storage)


def _reduce_handle(rebuild: Callable[..., Handle], handle: Handle, *more: Any) -> Reduced | None:
    view = queued_handles.bytes_to_send(handle)
    if view.place not in (SHARED, DISK):
        return None
    if not view.nbytes:
        return rebuild, (view.place, 0, 0, *more)
    lease = _lease_around(view.ptr, view.nbytes)
    if lease is None:
        return None
    return rebuild, (sharing.send(lease), view.ptr - lease.address, view.nbytes, *more)


def _reduce_buffer(buffer: Buffer) -> Reduced | None:
    return _reduce_handle(rebuild_buffer, buffer, buffer._tag)


def _reduce_storage(storage: torch.UntypedStorage) -> Reduced | None:
    if (lease := _lease_for_sharing(storage)) is None:
        return None
    if lease.is_batch and _uses_named_files():
        _leave_to_torch(storage, lease)
        return None
    return reference_to(storage)


def reference_to(storage: torch.UntypedStorage) -> Reduced | None:
    """None unless it is on the place."""
    if (lease := _lease_under(storage)) is None:
        return None
    try:
        reference = sharing.send(lease)
    except StateError:
        if not lease.is_batch:
            raise
        _leave_to_torch(storage, lease)
        return None
    offset = storage.data_ptr() - lease.address
    return rebuild_storage, (reference, offset, storage.nbytes(), lease.is_batch)


def _uses_named_files() -> bool:
    """torch's tensors then cost no descriptor, and outlive their sender. So must a batch."""
    import torch

    return bool(torch.multiprocessing.get_sharing_strategy() == "file_system")


def _leave_to_torch(storage: torch.UntypedStorage, lease: Lease) -> None:
    """Which moves it. An array may still point at the old bytes."""
    vars(storage)["_memory_moved_from"] = lease


def _reduce_tensor(tensor: torch.Tensor) -> Reduced | None:
    """It arrives as an export, and so as an alias of those that the receiver has on its bytes."""
    if not is_plain(tensor) or (lease := _lease_under(storage := tensor.untyped_storage())) is None:
        return None
    offset, itemsize = storage.data_ptr() - lease.address, tensor.element_size()
    if lease.is_batch or offset % itemsize or not tensor.numel():
        return None
    layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return rebuild_export, (sharing.send(lease), offset, storage.nbytes(), tensor.dtype, *layout)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its storage, dtype and layout are all there is to send."""
    import torch

    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_marked = tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    return is_dense and tensor.is_cpu and not is_marked


def _lease_under(storage: torch.UntypedStorage) -> Lease | None:
    if storage.device.type != "cpu" or not (nbytes := storage.nbytes()):
        return None
    try:
        return _lease_around(storage.data_ptr(), nbytes)
    except RuntimeError:  # a wrapper subclass's storage has no pointer
        return None


def _lease_around(address: int, nbytes: int) -> Lease | None:
    """None unless it is a shared block's. A user's allocator may put other memory on the place."""
    block = handle_at(address)
    if block is None or address + nbytes > block.ptr + block.nbytes:
        return None
    lease = block._lease()
    return lease if type(lease.owner) is Hold else None


def _receive(reference: sharing.Reference | Place) -> Allocation:
    enable()
    if isinstance(reference, Place):  # of a handle with no bytes
        return sharing.receiver(reference).empty()
    return sharing.receive(*reference)


def rebuild_allocation(reference: sharing.Reference | Place, offset: int, nbytes: int) -> Handle:
    block = _receive(reference)
    if offset:  # only a user's allocator hands out part of a block
        return block.view(offset, nbytes)
    block._set_size(nbytes)
    return block


def rebuild_view(reference: sharing.Reference | Place, offset: int, nbytes: int) -> View:
    return _receive(reference).view(offset, nbytes)


def rebuild_buffer(
    reference: sharing.Reference | Place, offset: int, nbytes: int, tag: str | None
) -> Handle:
    block = rebuild_allocation(reference, offset, nbytes)
    return Buffer._around(block, tag) if isinstance(block, Allocation) else block


def rebuild_storage(
    reference: sharing.Reference, offset: int, nbytes: int, is_batch: bool
) -> torch.UntypedStorage:
    enable()
    lease = sharing.receive(*reference, may_be_sent=not (is_batch and _uses_named_files()))._lease()
    lease.is_batch = is_batch
    return lease.storage(offset, nbytes)


def rebuild_export(reference: sharing.Reference, *layout: Any) -> torch.Tensor:
    return export_on(_receive(reference), *layout)


def export_on(
    block: Allocation,
    offset: int,
    nbytes: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    start: int,
) -> torch.Tensor:
    """`offset` and `nbytes` are its storage's, and `start` counts elements within that."""
    flat = block._lease().tensor(dtype, offset, nbytes - nbytes % dtype.itemsize)
    return flat.as_strided(shape, strides, flat.storage_offset() + start).detach()


class _ExitWait:
    """A message is void once its sender has ended, so a child gives its readers a moment."""

    wanted = True

    def arm(self) -> None:
        self.wanted = True
        util.Finalize(None, self._wait, exitpriority=-10)  # a queue flushes at -5

    def _wait(self) -> None:
        parent, deadline = multiprocessing.parent_process(), time.monotonic() + _SECONDS_FOR_READERS
        while self.wanted and parent and parent.is_alive() and has_unread_messages():
            if time.monotonic() > deadline:
                return
            time.sleep(0.002)


exit_wait = _ExitWait()
