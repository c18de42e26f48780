"""The kinds of device: built in, registered, or offered by installed packages."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from memory import _torch_private
from memory._errors import PlaceError
from memory._forks import no_fork

HOST = ("cpu", "pinned", "shared", "disk")
BUILT_IN = (*HOST, "sim", "cuda", "xpu", "mps")
ALIASES = {"gpu": "cuda", "hip": "cuda", "rocm": "cuda"}
ENTRY_POINT_GROUP = "device_memory.backends"

# What register_backend was given: a Backend, or something that makes one.
registered: dict[str, Any] = {}


@functools.cache
def entry_points() -> dict[str, Callable[[], Any]]:
    """A loader for each installed back end. Read late, because the scan is slow."""
    with no_fork():
        from importlib import metadata

    return {point.name: point.load for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def private_use() -> str | None:
    """The name of torch's PrivateUse1 device, if an extension has set one up."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    name = _torch_private.private_use_name()
    return name if hasattr(torch, name) else None


def processor(kind: str) -> str:
    """The kind of device that computes on this kind of memory: `cpu` for all host memory."""
    return "cpu" if kind in HOST else kind


def known() -> list[str]:
    kinds = [*BUILT_IN, private_use(), *registered, *entry_points()]
    return [kind for kind in dict.fromkeys(kinds) if kind]


def canonical(text: str) -> str:
    kind = ALIASES.get(text.lower(), text.lower())
    if kind not in BUILT_IN and kind not in registered and kind not in known():
        raise PlaceError(f"unknown kind of device {text!r}; the kinds are {', '.join(known())}")
    return kind
