"""Counting and handing out memory that torch or a user's allocator has made."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import attrs

from memory._errors import InvalidValueError
from memory._native.handles import Allocation
from memory._native.operands import locate, operand
from memory._native.tensors import is_torch_tensor
from memory.backends.torch_tensors import flat_bytes
from memory.interface.streams import Stream

if TYPE_CHECKING:
    from memory._native.pool import Pool

_made_up = itertools.count()


def made_up_address() -> int:
    """For memory whose handle is no address: above any real one, and 1 TiB from the next."""
    return (1 << 62) + (next(_made_up) % (1 << 21) << 40)


@attrs.frozen
class Adopted:
    """A block's owner, for memory that `handle` frees when it is dropped."""

    handle: Any
    address: int


def adopt_tensor(
    pool: Pool, tensor: Any, stream: Stream | None, torch_orders: bool = False
) -> Allocation | None:
    """With no addresses a part cannot have a storage, so the block's tensors are views of this."""
    addressable = pool.backend.addressable
    address = tensor.data_ptr() if addressable else made_up_address()
    if pool.has_shim_tensors:
        pool.untrack(tensor.untyped_storage().data_ptr())
    owner = Adopted(tensor, address) if addressable else None
    block = pool.adopt(owner, address, tensor.nbytes, stream)
    if block is not None:
        block._lease().torch_orders = torch_orders or not addressable
        if not addressable:
            block._keep_storage(tensor)
    return block


def adopt_supplied(
    pool: Pool, memory: Any, nbytes: int, stream: Stream | None
) -> Allocation | None:
    """A tensor or buffer from a user's allocator, once it has been checked."""
    what = f"the memory from the allocator of {pool.place}"
    given, backend = operand(memory, what, True), pool.backend
    if is_torch_tensor(memory):
        right_place = memory.device == backend.torch_device(pool.place.index or 0)
    else:
        right_place = backend.host_visible
    if not right_place:
        raise InvalidValueError(f"{what} is on {getattr(memory, 'device', 'cpu')}")
    if given.nbytes < nbytes:
        raise InvalidValueError(f"{what} has {given.nbytes} bytes, and {nbytes} were asked for")
    if backend.addressable and given.address % backend.alignment:
        raise InvalidValueError(
            f"{what} is at {given.address:#x}, which is not aligned to {backend.alignment}"
        )
    if backend.host_visible:
        return pool.adopt(Adopted(given, given.address), given.address, nbytes, stream)
    if not backend.addressable and locate(memory) is not None:
        raise InvalidValueError(f"{what} shares its storage with an earlier block")
    return adopt_tensor(pool, flat_bytes(memory)[:nbytes], stream)
