"""Turning spilling on in one process, with the guards on what would undo it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from _device_memory import ROOT
from memory import _patches
from memory._errors import out_of_memory
from memory._forks import no_fork
from memory._importing import when_imported
from memory._native import spill
from memory._native.ledger import job_headroom
from memory.interface.sizes import format_size


def switch(folder: bytes) -> None:
    """With no folder, what has spilled stays where it is, and so do the guards."""
    spill.set_folder(folder, os.fsencode(os.path.join(ROOT, "memory", "")))
    if folder:
        _guard()


@functools.cache
def _guard() -> None:
    _patches.FORK.apply(_fork)
    when_imported("torch", _guard_tensors)


def _guard_tensors() -> None:
    with no_fork():
        from memory.shared import reductions

    reductions.enable()
    _patches.PIN_MEMORY.apply(_pin_memory)


def _fork(original: Callable[[], int]) -> int:
    if why := spill.why_no_fork():
        text = f"cpu out of memory. A fork needs its own copy of what does not fit in RAM. {why}"
        raise out_of_memory(text, "device")
    return original()


def _pin_memory(original: Callable[..., Any], tensor: Any, *args: Any, **options: Any) -> Any:
    """The copy is torch's own, which no limit can refuse."""
    nbytes = tensor.numel() * tensor.element_size()
    if spill.would_spill(nbytes) and nbytes > job_headroom() and not tensor.is_pinned():
        raise out_of_memory(
            f"pinned out of memory. A pinned copy of {format_size(nbytes)} cannot spill, and would "
            "take the job past its limit. Pin it in parts.",
            "limit",
        )
    return original(tensor, *args, **options)
