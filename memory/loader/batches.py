"""In a DataLoader worker: getting a batch's tensors and arrays onto the shared place."""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from memory import _torch_private
from memory._native.operands import move_bytes
from memory.loader.worker_blocks import WorkerBlocks
from memory.shared import reductions, sharing
from memory.shared.reductions import Reduced
from memory.shared.spilled_storages import move_storage

Order = Literal["C", "F"]
_SMALLEST_ARRAY = 2048  # a smaller one is quicker inside the message
_SMALLEST_MOVED = 64 << 10


def take_over_collation(blocks: WorkerBlocks) -> None:
    """Has the default collate function stack tensors straight into a block."""
    functions, original = _torch_private.tensor_collation()

    def stack(batch: list[Any], **options: Any) -> Any:
        first = batch[0]
        if not (_is_dense_on_cpu(first) and first.numel() and blocks.can_share):
            return original(batch, **options)
        nbytes = sum([each.numel() for each in batch]) * first.element_size()
        storage = blocks.take(nbytes).storage(0, nbytes)
        return torch.stack(batch, 0, out=first.new(storage).resize_(len(batch), *first.shape))

    if functions.get(torch.Tensor) is original:
        functions[torch.Tensor] = stack


class BatchPickler:
    """Serves once. Pickle's memo keeps the aliasing, since it reduces each storage once."""

    def __init__(self, blocks: WorkerBlocks) -> None:
        self._blocks = blocks
        self.sent: list[sharing.Reference] = []
        self._tensor: torch.Tensor | None = None  # the last one, whose storage comes next

    def pickle(self, batch: object) -> bytes:
        file = io.BytesIO()
        pickler = ForkingPickler(file)
        table: Any = pickler.dispatch_table
        if not self._blocks.can_share:
            return bytes(pickler.dumps(batch))
        others, tensors = table[torch.UntypedStorage], table[torch.Tensor]
        tensors = getattr(tensors, "otherwise", tensors)
        table[torch.UntypedStorage] = lambda storage: self._reduce(storage) or others(storage)
        table[torch.Tensor] = functools.partial(self._reduce_tensor, tensors)
        table.setdefault(np.ndarray, self._reduce_array)
        pickler.dump(batch)
        return file.getvalue()

    def _reduce_tensor(self, reduce: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
        """The plain case skips torch's typed storage, which costs more than all the rest."""
        self._tensor = tensor
        if reduce is not reduce_tensor or not reductions.is_plain(tensor):
            return reduce(tensor)
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return rebuild_tensor, (tensor.untyped_storage(), tensor.dtype, *layout)

    def _reduce(self, storage: torch.UntypedStorage) -> Reduced | None:
        reduced = reductions.reference_to(storage) or self._copy(storage)
        if reduced is not None:
            self.sent.append(reduced[1][0])
        return reduced

    def _copy(self, storage: torch.UntypedStorage) -> Reduced | None:
        nbytes = storage.nbytes()
        if storage.device.type != "cpu" or not nbytes or storage.is_shared():
            return None
        moves = nbytes >= _SMALLEST_MOVED and self._is_worth_moving(storage)
        if moves and not _torch_private.can_swap_storages():
            return None  # torch moves it
        lease = self._blocks.take(nbytes)
        move_bytes(lease.address, storage.data_ptr(), nbytes)
        if moves:
            move_storage(storage, lease.storage(0, nbytes))
        return reductions.rebuild_storage, (sharing.send(lease), 0, nbytes, True)

    def _is_worth_moving(self, storage: torch.UntypedStorage) -> bool:
        """A table that samples are views of, or a constant, must not be copied for each batch."""
        number, tensor = self._blocks.batches_sent, self._tensor
        last, vars(storage)["_memory_sent_in"] = vars(storage).get("_memory_sent_in"), number
        if last is not None and number - last <= 2:
            return True
        if tensor is None or not _torch_private.has_storage(tensor):
            return False
        return tensor.untyped_storage() is storage and 2 * tensor.nbytes < storage.nbytes()

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        """It arrives as pickle would bring it: a contiguous, writable and private copy."""
        is_odd = array.dtype.hasobject or not array.dtype.isnative
        if pickle.DEFAULT_PROTOCOL >= 5:  # which keeps it read-only, and its axes in their order
            is_odd = is_odd or not (array.flags.writeable and array.flags.forc)
        if is_odd or array.nbytes < _SMALLEST_ARRAY:
            return array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        order: Order = "F" if array.flags.fnc else "C"
        lease = self._blocks.take(array.nbytes)
        _array_on(lease, array.shape, array.dtype, order)[...] = array
        self.sent.append(sharing.send(lease))
        return rebuild_array, (self.sent[-1], array.shape, array.dtype, order)


def _is_dense_on_cpu(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and tensor.is_cpu


def rebuild_tensor(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


def rebuild_array(
    reference: sharing.Reference, shape: tuple[int, ...], dtype: Any, order: Order
) -> np.ndarray[Any, Any]:
    """On the block, it would be shared with every later fork."""
    lease = sharing.receive(*reference, may_be_sent=False)._lease()
    return _array_on(lease, shape, dtype, order).copy(order)


def _array_on(lease: Any, shape: tuple[int, ...], dtype: Any, order: Order) -> np.ndarray[Any, Any]:
    return np.ndarray(shape, dtype, lease, order=order)
