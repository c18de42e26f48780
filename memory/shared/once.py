"""`shared_once`: one process of the machine builds a result, and all hold its blocks."""

from __future__ import annotations

import hashlib
import io
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from memory import _torch_private
from memory._errors import (
    InvalidTypeError,
    InvalidValueError,
    UnsupportedError,
)
from memory._native.handles import Allocation, handle_at
from memory._native.shared import Hold
from memory.interface import functions, moving
from memory.interface.buffer import Buffer
from memory.interface.place import DISK, SHARED
from memory.interface.shared_list import SharedList
from memory.shared import election, manifests, reductions
from memory.shared.manifests import Manifest
from memory.shared.spilled_storages import place_with_room

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
_FORMAT = 1  # of a manifest, and of the files that it names. Other formats never meet.
_MOST_DEPTH = 32


def find_or_build(name: str, build: Callable[[], T]) -> T:
    reductions.enable()
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:40]
    key = f"device-memory-once-{_FORMAT}-{digest}"
    manifest = manifests.find(key)
    while manifest is None:
        turn = election.take_turn(key)
        try:
            manifest = manifests.find(key)
            if turn.is_holder:
                if manifest is None:
                    manifests.show(key, manifest := _pack(build()))
                turn.hand_over()
        finally:
            turn.close()
    result: T = _Unpickler(manifest).load()
    return result


def _leaves(value: object, keys: tuple[object, ...] = ()) -> Iterator[Any]:
    torch, where = sys.modules.get("torch"), "".join(f"[{key!r}]" for key in keys)
    if isinstance(value, Mapping):
        if len(keys) == _MOST_DEPTH:
            raise InvalidValueError(f"build() gave dicts that nest over {_MOST_DEPTH} deep")
        for key, each in value.items():
            yield from _leaves(each, (*keys, key))
    elif isinstance(value, SharedList):
        yield value
    elif torch is not None and isinstance(value, torch.Tensor):
        if not (_torch_private.dense_storage_id(value) and value.is_cpu) or value.is_quantized:
            raise UnsupportedError(
                f"shared_once takes dense CPU tensors, and build(){where} is one of {value.dtype} "
                f"with layout {value.layout} on {value.device}"
            )
        yield value
    else:
        raise InvalidTypeError(
            f"shared_once takes a SharedList, a tensor or a dict of those, and build(){where} is "
            f"of type {type(value).__name__}"
        )


def _pack(result: object) -> Manifest:
    pickler = _Pickler(file := io.BytesIO())
    tensors = []
    for leaf in _leaves(result):
        if isinstance(leaf, SharedList):
            pickler.add_chunks(leaf)
        else:
            tensors.append(leaf)
    pickler.add_tensors(tensors)
    pickler.dump(result)
    return Manifest(file.getvalue(), pickler.blocks)


def _shared_block_at(address: int, nbytes: int) -> Allocation | None:
    block = handle_at(address) if nbytes else None
    is_ours = block is not None and type(block._lease().owner) is Hold
    return block if block and is_ours and address + nbytes <= block.ptr + block.nbytes else None


def _own_block(handle: Allocation) -> Allocation:
    """Another handle, on all of its block."""
    if (block := _shared_block_at(handle.ptr, handle.nbytes)) is None or block.ptr != handle.ptr:
        raise UnsupportedError(f"shared_once cannot use your allocator on {handle.place}")
    return block


class _Pickler(pickle.Pickler):
    """What is on `shared` or `disk` stays there, and all else is copied to `shared`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.blocks: list[Allocation] = []
        self._positions: dict[int, int] = {}  # by a block's address
        self._references: dict[int, tuple[Any, ...]] = {}  # by an object's id
        self._known: list[object] = []  # so that no other gets that id

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        return self._references.get(id(value))

    def _refer(self, value: object, block: Allocation, *layout: Any) -> None:
        if block.ptr not in self._positions:
            self._positions[block.ptr] = len(self.blocks)
            self.blocks.append(block)
        self._known.append(value)
        self._references[id(value)] = self._positions[block.ptr], *layout

    def add_chunks(self, items: SharedList[Any]) -> None:
        if items.place not in (SHARED, DISK):
            raise InvalidValueError(f"build() gave {items!r}; put it on 'shared' or 'disk'")
        for chunk in items._chunks:
            self._refer(chunk, _own_block(chunk))

    def add_tensors(self, tensors: list[torch.Tensor]) -> None:
        """The copies are in one block, so that whoever holds any of them holds all."""
        by_storage = defaultdict(list)
        for tensor in tensors:
            by_storage[_torch_private.dense_storage_id(tensor)].append(tensor)
        to_copy = []
        for group in map(moving.covering, by_storage.values()):
            address = group.tensors[0].untyped_storage().data_ptr() + group.start
            if (block := _shared_block_at(address, group.nbytes)) is None:
                to_copy.append(group)
            else:
                self._add_group(group, block, address - block.ptr)
        offsets, total = moving.lay_out(to_copy)
        if to_copy:
            block = _own_block(functions.alloc(place_with_room(total, lasts=True), max(total, 1)))
            for group, offset in zip(to_copy, offsets, strict=True):
                if group.nbytes:
                    functions.copy(block.view(offset, group.nbytes), moving.bytes_of(group))
                self._add_group(group, block, offset)

    def _add_group(self, group: moving.Aliases, block: Allocation, offset: int) -> None:
        for each in group.tensors:
            first = int(each.storage_offset()) - group.start // each.element_size()
            layout = tuple(each.shape), each.stride(), first if each.numel() else 0
            marks = each.is_conj(), each.is_neg()
            self._refer(each, block, offset, group.nbytes, each.dtype, layout, marks)


class _Unpickler(pickle.Unpickler):
    def __init__(self, manifest: Manifest) -> None:
        super().__init__(io.BytesIO(manifest.result))
        self._blocks = manifest.blocks
        self._loaded: dict[tuple[Any, ...], Any] = {}

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        if reference not in self._loaded:
            block = self._blocks[reference[0]]
            load = _tensor if reference[1:] else _chunk
            self._loaded[reference] = load(block, *reference[1:])
        return self._loaded[reference]


def _chunk(block: Allocation) -> Buffer:
    return Buffer._around(block, None)


def _tensor(
    block: Allocation,
    offset: int,
    nbytes: int,
    dtype: torch.dtype,
    layout: tuple[Any, Any, int],
    marks: tuple[bool, bool],
) -> torch.Tensor:
    import torch

    with torch.inference_mode(False):
        if nbytes:
            tensor = reductions.export_on(block, offset, nbytes, dtype, *layout)
        else:
            tensor = torch.empty_strided(layout[0], layout[1], dtype=dtype, device="cpu")
    _torch_private.set_bits(tensor, *marks)
    return tensor
