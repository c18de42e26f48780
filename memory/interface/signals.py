"""Living with the program's signal handlers, which can raise between any two lines of Python.

Three kinds of code must not be interrupted: destructors, where the exception would be lost; code
that catches a driver's errors, which would take it for one; and the entry and exit of a scope,
which would stay open. None of them may wait for long, since Ctrl-C waits for them.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar, cast

from memory._native.handles import Uninterrupted

F = TypeVar("F", bound=Callable[..., object])
P = ParamSpec("P")
T = TypeVar("T")

# For a warning from the generator of a `scope`, to name the `with` statement. See `entering`.
WITH_STACKLEVEL = 4 if sys.version_info < (3, 14) else 5


def uninterrupted(function: F) -> F:
    """A decorator: signal handlers wait until the call has returned."""
    return cast(F, functools.update_wrapper(Uninterrupted(function), function))


def entering(enter: F) -> F:
    """`uninterrupted`, for an `__enter__`.

    From Python 3.14, handlers run as a native `__enter__` returns, and `with` then never exits the
    scope. None runs as a Python one returns, so there this is one, and exits the scope itself.
    """
    held = uninterrupted(enter)
    if sys.version_info < (3, 14):
        return held

    def enter_or_exit(self: Any) -> object:
        entered: list[object] = []
        try:
            entered.extend(map(held, [self]))  # native, so no handler runs before it is noted
        except BaseException:
            if entered:
                self.__exit__(None, None, None)
            raise
        return entered[0]

    return cast(F, functools.update_wrapper(enter_or_exit, enter))


class _Scope(Generic[T]):
    """What `scope` makes. Like contextlib's, it also serves as a decorator."""

    def __init__(self, make: functools.partial[Any]) -> None:
        self._make = make
        self._manager: contextlib.AbstractContextManager[T] = make()

    def __repr__(self) -> str:
        return f"<{self._make.func.__name__}(), for a `with` block>"

    @entering
    def __enter__(self) -> T:
        return self._manager.__enter__()

    @uninterrupted
    def __exit__(self, *exception: Any) -> None:
        self._manager.__exit__(*exception)

    def __call__(self, function: F) -> F:
        def inside(*args: Any, **kwargs: Any) -> Any:
            with _Scope(self._make):
                return function(*args, **kwargs)

        return cast(F, functools.wraps(function)(inside))


def scope(generator: Callable[P, Iterator[T]]) -> Callable[P, contextlib.AbstractContextManager[T]]:
    """`contextlib.contextmanager`, for a scope that closes wherever an interrupt lands.

    The generator may pass slow work to `interruptible`. It cannot suppress an exception.
    """
    manager = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def make(*args: P.args, **kwargs: P.kwargs) -> _Scope[T]:
        return _Scope(functools.partial(manager, *args, **kwargs))

    return make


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


@uninterrupted
def start_thread(target: Callable[[], object], name: str) -> threading.Thread:
    """A daemon that blocks all signals from its start, since those are for the program."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return thread
