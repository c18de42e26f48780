"""Shared handles that were freed while a multiprocessing Queue may still have had to pickle them.

A Queue does that later, on a thread, and would drop the item. So the block is kept aside until the
queues are idle, or have let go of the handle.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

from memory._errors import FreedError
from memory._native.handles import Handle, View
from memory._native.signals import Ignoring

_kept: dict[int, tuple[Handle, View]] = {}  # by the handle's id


def keep_if_queued(handle: Handle) -> None:
    let_go()
    if _is_any_queue_busy():
        _kept[id(handle)] = handle, handle.view()


def bytes_to_send(handle: Handle) -> View:
    """They stay good if another thread frees the handle."""
    try:
        return handle.view()
    except FreedError:
        if (found := _kept.get(id(handle))) is None:
            raise
        return found[1]


def let_go() -> None:
    if _kept:
        keys = list(_kept)  # first, since a handle may be kept meanwhile
        is_busy = _is_any_queue_busy()
        for key in keys:
            found = _kept.get(key)
            # The pair has one reference to the handle, and this call one.
            if found is not None and not (is_busy and sys.getrefcount(found[0]) > 2):
                _kept.pop(key, None)


def _is_any_queue_busy() -> bool:
    return any(
        each.name == "QueueFeederThread" and _is_busy(each) for each in threading.enumerate()
    )


def _is_busy(feeder: Any) -> bool:
    """Nothing public says. An idle one has no items, and waits on a condition for the next."""
    with Ignoring(AttributeError, ValueError):
        items, condition = feeder._args[:2]
        return bool(items) or not condition._waiters
    return bool(feeder.is_alive())
