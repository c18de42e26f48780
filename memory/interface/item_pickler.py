"""Pickling the items of a SharedList. The pickles name nothing of ours, since users store them."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from typing import Any

import attrs

from memory import _torch_private

_PROTOCOL = 5


@attrs.frozen
class _Call:
    """It is unpickled as the call's result."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class ItemPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        """torch pickles a tensor's whole storage, so each row of a table would have all of it. Its
        way is also slow to read, and cannot read some dtypes at all, such as uint16."""
        torch = sys.modules.get("torch")
        if torch is None or type(value) is not torch.Tensor:
            return NotImplemented
        if not _torch_private.dense_storage_id(value) or not value.is_cpu or not value.numel():
            return NotImplemented
        if not (value.requires_grad or vars(value)):
            return _by_value(torch, value)
        if value.untyped_storage().nbytes() <= value.nbytes:
            return NotImplemented
        own = value.detach().clone().requires_grad_(value.requires_grad)
        vars(own).update(vars(value))
        return own.__reduce_ex__(_PROTOCOL)


def _by_value(torch: Any, tensor: Any) -> tuple[Any, ...]:
    """Its dimensions keep their order in memory, as in `channels_last`."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    source, data = tensor.permute(order), bytearray(tensor.nbytes)
    read = functools.partial(torch.frombuffer, dtype=tensor.dtype)
    read(data).view(source.shape).copy_(source)
    made = _Call(read, (data,))
    if tensor.dim() != 1:
        made = _Call(torch.reshape, (made, tuple(source.shape)))
    if order != sorted(order):
        made = _Call(torch.permute, (made, [order.index(each) for each in range(len(order))]))
    return torch.clone, (made,)  # which can be resized, like any other
