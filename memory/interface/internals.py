"""The one private module that `device_contexts` imports: what it needs beyond the public names."""

import contextlib
from typing import Any

from memory._native.dispatch import Dispatcher
from memory._native.handles import ContextBase, interruptible, is_torch_tensor
from memory._torch_private import compile_as, compile_as_constant, map_leaves
from memory.interface.functions import current_place, places, set_current, use
from memory.interface.kinds import processor
from memory.interface.place import PlaceLike
from memory.interface.records import Record
from memory.interface.signals import WITH_STACKLEVEL, entering, scope, uninterrupted
from memory.interface.sizes import format_size
from memory.interface.streams import check_priority, kept_in_capture
from memory.interface.table import clear_with
from memory.interface.threads import choice, pop_guard, push_guard

__all__ = [
    "WITH_STACKLEVEL",
    "ContextBase",
    "Dispatcher",
    "PlaceLike",
    "Record",
    "check_priority",
    "choice",
    "clear_with",
    "compile_as",
    "compile_as_constant",
    "current_place",
    "entering",
    "format_size",
    "interruptible",
    "is_torch_tensor",
    "kept_in_capture",
    "map_leaves",
    "places",
    "pop_guard",
    "processor",
    "publish",
    "push_guard",
    "scope",
    "set_current",
    "uninterrupted",
    "use",
]


def publish(package: dict[str, Any]) -> None:
    """Give a package's classes its name, so that a pickle still loads after a module has moved."""
    name = package["__name__"]
    for value in map(package.get, package["__all__"]):
        if isinstance(value, type) and value.__module__.startswith(f"{name}."):
            with contextlib.suppress(TypeError):  # a native class cannot be changed
                value.__module__ = name
