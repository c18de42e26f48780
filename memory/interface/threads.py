"""What belongs to a thread or a task, and locks that are safe across a fork and an interrupt."""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TypeVar

from memory._errors import InvalidTypeError
from memory._forks import RLock, after_fork, before_fork
from memory.interface.signals import destructor

T = TypeVar("T")
V = TypeVar("V")

# Only the native tag scopes make its values, and allocations read them with no interpreter lock.
open_tags: ContextVar[object] = ContextVar("memory.tags", default=None)
may_reclaim: ContextVar[bool] = ContextVar("memory.may_reclaim", default=True)


def with_value(variable: ContextVar[V], value: V, function: Callable[..., T], *args: object) -> T:
    """Calls it in a copy of the context, so that no interrupt can leave the value set."""
    if variable.get() is value:
        return function(*args)
    context = copy_context()
    context.run(variable.set, value)
    return context.run(function, *args)


def check_reclaim(reclaim: object) -> None:
    if not isinstance(reclaim, bool):
        raise InvalidTypeError(f"reclaim must be True or False, got {reclaim!r}")


def reclaiming(reclaim: bool, function: Callable[..., T], *args: object) -> T:
    """`reclaim=False` holds for all that the call allocates, through any slot or allocator."""
    check_reclaim(reclaim)
    return function(*args) if reclaim else with_value(may_reclaim, False, function, *args)


os.register_at_fork(
    before=destructor(before_fork),
    after_in_parent=destructor(after_fork),
    after_in_child=destructor(after_fork),
)


class ProcessLock:
    """A re-entrant lock that a forked child cannot inherit held: `with self._lock(): ...`."""

    def __init__(self) -> None:
        self._locks: dict[int, RLock] = {}

    def __call__(self) -> RLock:
        pid = os.getpid()
        return self._locks.get(pid) or self._locks.setdefault(pid, RLock())


class _DeviceChoice(threading.local):
    """The kind of device that this thread has made current, if it has."""

    def __init__(self) -> None:
        self.backend: object = None
        self.label = ""  # the whole choice as text, for compiled code to guard on
        self.kind = ""
        self._indices: dict[str, int] = {}

    def choose(self, backend: object, kind: str) -> None:
        self.backend, self.kind = backend, kind
        switched = sorted(pair for pair in self._indices.items() if pair[1])
        self.label = f"{kind}{switched or ''}"

    def note_index(self, kind: str, index: int) -> None:
        self._indices[kind] = index
        self.choose(self.backend, self.kind)


choice = _DeviceChoice()
