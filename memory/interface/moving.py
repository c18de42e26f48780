"""`move`: a tensor's, module's or optimizer's tensors, packed into one Buffer."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from memory import _torch_private
from memory._errors import InvalidTypeError, UnsupportedError
from memory._native.operands import locate
from memory.interface import functions
from memory.interface.buffer import Buffer
from memory.interface.signals import restarted

if TYPE_CHECKING:
    import torch

    from memory.interface.place import PlaceLike

_ALIGNMENT = 256


@attrs.frozen
class Aliases:
    """The live tensors on one storage, and the bytes of it that they cover."""

    tensors: list[torch.Tensor]
    start: int
    nbytes: int


def move(
    thing: torch.Tensor | torch.nn.Module | torch.optim.Optimizer,
    place: PlaceLike,
    *,
    tag: str | None = None,
) -> Buffer:
    """Put the tensors of `thing` in one new Buffer: `memory.move(model, "cuda", tag="weights")`.

    Those are a tensor and its gradient; a module's parameters, gradients and buffers; or an
    optimizer's state. The objects stay the same, and so do their ties and views. The Buffer can
    sleep where the place allows. A failure changes nothing.
    """
    import torch

    place = functions.current_place(place)
    device = functions.get_backend(place).torch_device(place.index or 0)
    groups = _with_aliases(list(_tensors_of(thing, device)))
    offsets, total = lay_out(groups)
    try:
        buffer = Buffer(place, total, tag=tag, max_nbytes=total)
    except UnsupportedError:
        buffer = Buffer(place, total, tag=tag)
    changes = []
    with torch.inference_mode(False), torch.no_grad():
        for group, offset in zip(groups, offsets, strict=True):
            flat = buffer.tensor(torch.uint8, group.nbytes, offset)
            if group.nbytes:
                functions.copy(flat, bytes_of(group))
            changes += [(each, _alike(each, flat, group.start)) for each in group.tensors]
    _rebind(changes)
    return buffer


def _tensors_of(thing: Any, device: torch.device) -> Iterator[torch.Tensor]:
    import torch

    if isinstance(thing, torch.optim.Optimizer):
        yield from _state_of(thing, device)
        return
    if isinstance(thing, torch.nn.Module):
        tensors = [*thing.parameters(), *thing.buffers()]
    elif isinstance(thing, torch.Tensor):
        tensors = [thing]
    else:
        raise InvalidTypeError(
            f"move takes a tensor, a module or an optimizer, got {type(thing).__name__}"
        )
    for tensor in tensors:
        yield tensor
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            yield tensor.grad


def _state_of(optimizer: torch.optim.Optimizer, device: torch.device) -> Iterator[torch.Tensor]:
    """torch wants a count of steps on the CPU, unless its update runs as one kernel or a graph."""
    for group in optimizer.param_groups:
        moves_steps = group.get("capturable") or group.get("fused")
        for parameter in group["params"]:
            for name, value in optimizer.state.get(parameter, {}).items():
                if name != "step" or moves_steps:
                    yield from _nested(value)


def _nested(value: object) -> Iterator[torch.Tensor]:
    import torch

    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _nested(each)


def _with_aliases(tensors: list[torch.Tensor]) -> list[Aliases]:
    """Views that the program keeps elsewhere move too, or they would be left on the old bytes."""
    import torch

    by_storage: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if not (storage := _torch_private.dense_storage_id(tensor)) or tensor.is_meta:
            raise UnsupportedError(
                f"move takes dense tensors that have memory, got a {type(tensor).__name__} of "
                f"{tensor.dtype} with layout {tensor.layout} on {tensor.device}"
            )
        if (lease := locate(tensor)) is not None and lease.sparse:
            raise UnsupportedError(
                f"a tensor of shape {tuple(tensor.shape)} lies on a sparse Buffer, as those of a "
                "BufferCache can, so its aliases have holes; move its clone()"
            )
        by_storage[storage][id(tensor)] = tensor
    for each in gc.get_objects():
        is_tensor = issubclass(type(each), torch.Tensor)  # isinstance would wake lazy objects
        if is_tensor and (storage := _torch_private.dense_storage_id(each)) in by_storage:
            by_storage[storage][id(each)] = each
    return [covering(list(aliases.values())) for aliases in by_storage.values()]


def covering(tensors: list[torch.Tensor]) -> Aliases:
    starts, ends = [], []
    for each in tensors:
        if each.numel():
            first = int(each.storage_offset())
            steps = zip(each.shape, each.stride(), strict=True)
            starts.append(first * each.element_size())
            ends.append(
                (first + sum((n - 1) * step for n, step in steps) + 1) * each.element_size()
            )
    start = min(starts, default=0)
    start -= start % max(each.element_size() for each in tensors)
    return Aliases(tensors, start, max(ends, default=0) - start)


def lay_out(groups: list[Aliases]) -> tuple[list[int], int]:
    """Their offsets in one block, and its size."""
    offsets, total = [], 0
    for group in groups:
        offsets.append(total + -total % _ALIGNMENT)
        total = offsets[-1] + group.nbytes
    return offsets, total


def bytes_of(group: Aliases) -> torch.Tensor:
    import torch

    first = group.tensors[0]
    flat = torch.empty(0, dtype=torch.uint8, device=first.device)
    return flat.set_(first.untyped_storage(), group.start, (group.nbytes,), (1,))


def _alike(old: torch.Tensor, flat: torch.Tensor, start: int) -> torch.Tensor:
    """A tensor that lies in `flat` as `old` does in its storage, counted from `start`."""
    import torch

    offset = (int(flat.storage_offset()) - start) // old.element_size() + int(old.storage_offset())
    with torch.inference_mode(old.is_inference()):
        new = torch.empty(0, dtype=old.dtype, device=flat.device)
        new.set_(flat.untyped_storage(), offset if old.numel() else 0, old.shape, old.stride())
        _torch_private.set_bits(new, old.is_conj(), old.is_neg())
    return new


@restarted
def _rebind(changes: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for old, new in changes:
        old.data = new
