"""Has torch.compile notice the layout of exports that it compiles as aliases.

A graph that writes to one of two overlapping inputs has their offsets and their storage's size in
it as constants. Both change when exports are joined or split, and torch has neither in its guards
or in the key of its cache.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

from memory import _patches, _torch_private
from memory._importing import when_imported
from memory._native.operands import locate
from memory._native.tensors import is_torch_tensor


@functools.cache
def enable() -> None:
    when_imported(_patches.GRAPH_CACHE, _patch)


def _patch() -> None:
    _patches.GRAPH_CACHE_KEY.apply(_extend_key)
    _patches.COMPILED_ALIASES.apply(_add_guards)


def _aliases(inputs: list[Any]) -> list[list[int]]:
    """The positions of the exports that share a storage, for each storage."""
    by_storage = defaultdict(list)
    for position, each in enumerate(inputs):
        tensor = each.example
        if is_torch_tensor(tensor) and _torch_private.data_address(tensor) and locate(tensor):
            by_storage[tensor.untyped_storage()].append(position)
    return [positions for positions in by_storage.values() if len(positions) > 1]


def _extend_key(original: Any, details: Any, /, *args: Any, **options: Any) -> None:
    original(details, *args, **options)
    inputs = _torch_private.graph_inputs()
    groups = [[(at, inputs[at].example) for at in positions] for positions in _aliases(inputs)]
    if groups:
        details._memory_inputs = "".join(
            f"{[(at, x.storage_offset(), x.untyped_storage().nbytes()) for at, x in group]}"
            for group in groups
        )


def _add_guards(original: Any, wrapper: Any, /, *args: Any, **options: Any) -> Any:
    """It is called for a cached graph too."""
    inputs = _torch_private.graph_inputs() if wrapper.needs_post_compile else []
    for positions in _aliases(inputs):
        for position in positions:
            _torch_private.guard_result(inputs[position], "storage_offset")
            _torch_private.guard_result(inputs[position], "untyped_storage", "nbytes")
    return original(wrapper, *args, **options)
