"""Finds the CUDA or HIP runtime that torch uses."""

from __future__ import annotations

import ctypes
import functools

import torch

from memory import _torch_private
from memory._native.devices import CALLS, Runtime
from memory._native.signals import Undo
from memory.backends import pending
from memory.interface.signals import Scope


@functools.cache
def runtime() -> Runtime | None:
    """None if torch has none, or keeps it to itself. torch's own events and copies then serve."""
    if not torch.backends.cuda.is_built():
        return None
    prefix = "hip" if torch.version.hip else "cuda"
    # In the order that the loader searched for torch, so that a preloaded library wins here too.
    libraries = ctypes.CDLL(None), ctypes.CDLL(_torch_private.extension_path())
    addresses = {}
    for name in CALLS:
        found = [getattr(each, prefix + name) for each in libraries if hasattr(each, prefix + name)]
        if not found:
            return None
        addresses[name] = ctypes.cast(found[0], ctypes.c_void_p).value or 0
    return Runtime(addresses, *_torch_private.cuda_device_switches(), pending.poll)


def beside_captures() -> Scope[None]:
    """For calls that would otherwise ruin a graph capture on another thread.

    Choose the device first, since this makes a context on the current one.
    """

    def relax(undo: Undo) -> None:
        if calls := runtime():
            calls.relax_capture_mode(undo)

    return Scope(relax)
