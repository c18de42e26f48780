"""Living with the program's signal handlers, which can raise between any two lines of Python.

Such an exception is an interrupt. It would be lost in a destructor, be taken for a driver's error
by code that catches those, and leave a `with` block half open. See docs/architecture.md.
"""

from __future__ import annotations

import _thread
import functools
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from memory._native.signals import Restarted, Undo, close_scope

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")


def restarted(function: F) -> F:
    """A decorator: an interrupt starts the call again, and is raised once it has ended."""
    return cast(F, functools.update_wrapper(Restarted(function, False), function))


def destructor(function: F) -> F:
    """`restarted`, for a `__del__` or a weak reference's callback."""
    return cast(F, functools.update_wrapper(Restarted(function, True), function))


def enter_scope(self: Any) -> Any:
    """An `__enter__`. From Python 3.14 a compiled one could be interrupted as it returns."""
    undo = Undo()
    try:
        result = self._open(undo)
        undo._keep_for(self)
        return result
    except BaseException:
        undo._run()
        raise


class Scope(Generic[T]):
    """A `with` block or a decorator that closes wherever Ctrl-C lands.

        def quiet(undo: memory.Undo) -> None:
            undo.add(logger.setLevel, logger.level)
            logger.setLevel("ERROR")

        with memory.Scope(quiet): ...

    A subclass may define `_open(self, undo)` in place of passing a function. If what it changes
    belongs to the thread, it sets `_per_thread`, and many threads can then enter one object.
    """

    _per_thread = False

    def __init__(self, open: Callable[[Undo], T]) -> None:
        self._function = open

    def _open(self, undo: Undo) -> T:
        return self._function(undo)

    if TYPE_CHECKING:

        def __enter__(self) -> T: ...

        def __exit__(self, *exception: object) -> None: ...
    else:
        __enter__, __exit__ = enter_scope, close_scope

    def __call__(self, function: F) -> F:
        def inside(*args: Any, **kwargs: Any) -> Any:
            with Scope(self._open):
                return function(*args, **kwargs)

        return cast(F, functools.wraps(function)(inside))

    def __repr__(self) -> str:
        return "<Scope, for a `with` block>"


class LiveObjects(Generic[T]):
    """A weak set that, unlike the standard one, runs no Python when a member dies."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def discard(self, member: T) -> None:
        self._references.discard(weakref.ref(member))

    def __iter__(self) -> Iterator[T]:
        members = [reference() for reference in self._references.copy()]
        return iter([member for member in members if member is not None])


def _block_signals(undo: Undo) -> None:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    undo.add(signal.pthread_sigmask, signal.SIG_SETMASK, before)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def start_thread(thread: threading.Thread) -> None:
    """With all signals blocked, since those are for the program.

    Another thread calls its `start`, which an interrupt could leave with a lock held.
    """
    with Scope(_block_signals):
        _thread.start_new_thread(thread.start, ())
