"""`shared_once`: its checks. The work is in `shared/once.py`, which loads at the first call."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from memory._errors import InvalidTypeError, InvalidValueError, NotInitializedError, StateError
from memory._forks import no_fork
from memory.interface.table import utils

T = TypeVar("T")


class _Thread(threading.local):
    building: frozenset[str] = frozenset()


_thread = _Thread()


def shared_once(name: str, build: Callable[[], T]) -> T:
    """One copy for this user on this machine: `memory.shared_once("wiki-v2", load_dataset)`.

    One process calls `build()`, and the others wait for its result: a `SharedList`, a CPU tensor,
    or a dict of those. If it fails or is killed, the next one builds. The result lives while any
    caller holds it, and a write to a tensor is seen by all.
    """
    if not isinstance(name, str):
        raise InvalidTypeError(f"name must be a string, got {name!r}")
    if not name:
        raise InvalidValueError("name must not be empty")
    if not callable(build):
        raise InvalidTypeError(f"build must be callable, got {build!r}")
    if name in _thread.building:
        raise StateError(f"shared_once({name!r}) was called by its own build(), and would hang")
    if not utils.initialized:
        raise NotInitializedError("shared_once() was called before memory.init()")
    with no_fork():
        from memory.shared.once import find_or_build

    return find_or_build(name, lambda: _built(name, build))


def _built(name: str, build: Callable[[], T]) -> T:
    before = _thread.building
    try:
        _thread.building = before | {name}
        return build()
    finally:
        _thread.building = before
