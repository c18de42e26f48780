"""Turning spilling on in one process, with the guards on what would undo it."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from _device_memory import ROOT
from memory import _patches, _torch_private
from memory._errors import out_of_memory
from memory._forks import no_fork
from memory._importing import when_imported
from memory._native import spill
from memory._native.ledger import job_headroom
from memory._native.signals import Ignoring
from memory.interface.sizes import format_size

_TORCH_BYTES, _PYTHON_BYTES = 160 << 20, 24 << 20  # about what a new process takes to import them
_FORK_SHARE = 4  # a fork soon copies about one part in so many of that


def switch(folder: bytes) -> None:
    """With no folder, what has spilled stays where it is, and so do the guards."""
    spill.set_folder(folder, os.fsencode(os.path.join(ROOT, "memory", "")))
    if folder:
        _guard()


@functools.cache
def _guard() -> None:
    _patches.FORK.apply(_fork)
    when_imported("multiprocessing.process", lambda: _patches.START_PROCESS.apply(_start_process))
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


def _start_process(original: Callable[[Any], None], process: Any) -> None:
    """A worker's Python objects cannot spill, and by the time that they exist it is too late."""
    with no_fork():
        import multiprocessing

        import psutil

    way = getattr(process, "_start_method", None) or multiprocessing.get_start_method(True)
    each = _TORCH_BYTES if "torch" in sys.modules else _PYTHON_BYTES
    if way == "fork" or (way is None and sys.version_info < (3, 14)):
        wanted = each // _FORK_SHARE
    else:
        wanted = each
        for other in multiprocessing.active_children():  # which may still be starting
            with Ignoring(psutil.Error):
                if time.time() - (started := psutil.Process(other.pid)).create_time() < 10:
                    size = started.memory_info()
                    wanted += max(each - (size.rss - size.shared), 0)
    spill.make_room(wanted)
    original(process)


def _pin_memory(original: Callable[..., Any], tensor: Any, *args: Any, **options: Any) -> Any:
    """The copy is torch's own, which no limit can refuse."""
    nbytes = tensor.nbytes if _torch_private.dense_storage_id(tensor) else 0
    if spill.would_spill(nbytes, False) and nbytes > job_headroom() and not tensor.is_pinned():
        raise out_of_memory(
            f"pinned out of memory. A pinned copy of {format_size(nbytes)} cannot spill, and would "
            "take the job past its limit. Pin it in parts.",
            "limit",
        )
    return original(tensor, *args, **options)
