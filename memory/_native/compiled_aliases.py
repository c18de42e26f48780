"""Has torch.compile notice the layout of exports that it compiles as aliases.

A graph that writes to one of two overlapping inputs has their offsets and their storage's size in
it as constants. Both change when exports are joined or split, and torch has neither in its guards
or in the key of its cache.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from memory import _torch_private
from memory._importing import when_imported
from memory._native.handles import is_torch_tensor, locate


def enable() -> None:
    when_imported(_torch_private.GRAPH_CACHE, _patch)


def _patch() -> None:
    _torch_private.extend_graph_cache_key(_layouts)
    _torch_private.after_compiling_aliases(_add_guards)


def _aliases(inputs: list[Any]) -> list[list[int]]:
    """The positions of the exports that share a storage, for each storage."""
    by_storage = defaultdict(list)
    for position, each in enumerate(inputs):
        tensor = each.example
        if is_torch_tensor(tensor) and _torch_private.data_address(tensor) and locate(tensor):
            by_storage[tensor.untyped_storage()].append(position)
    return [positions for positions in by_storage.values() if len(positions) > 1]


def _layouts(inputs: list[Any]) -> str:
    groups = [[(at, inputs[at].example) for at in positions] for positions in _aliases(inputs)]
    return "".join(
        f"{[(at, x.storage_offset(), x.untyped_storage().nbytes()) for at, x in group]}"
        for group in groups
    )


def _add_guards(inputs: list[Any]) -> None:
    for positions in _aliases(inputs):
        for position in positions:
            _torch_private.guard_result(inputs[position], "storage_offset")
            _torch_private.guard_result(inputs[position], "untyped_storage", "nbytes")
