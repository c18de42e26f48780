"""Keeps a fork out of work that a child could not finish: `with no_fork(): ...`.

A child has only the thread that forked. If another was importing a module, the child would wait
for that module's lock for ever. So each import that we put off until a first use stands in it.
"""

import _thread
import sys
import threading
import time
import weakref
from typing import TYPE_CHECKING

_PATIENCE_SECONDS = 30  # the work may itself be waiting for the thread that forks

if TYPE_CHECKING or sys.version_info < (3, 14):
    RLock = _thread.RLock
else:

    class RLock(_thread.RLock):
        """A signal handler can run as a compiled `__enter__` returns, and would leave it held."""

        def __enter__(self):
            taken = []
            try:
                taken.extend(map(_thread.RLock.acquire, (self,)))  # no handler runs in between
            except BaseException:
                if taken:
                    self.release()
                raise


class _Thread(threading.local):
    lock: RLock | None = None  # each has its own, so that they never wait for each other


_own = _Thread()
_door = RLock()  # guards `_locks`. A fork holds it, and all of those.
_locks: set[weakref.ref[RLock]] = set()


def no_fork() -> RLock:
    if _own.lock is None:
        with _door:
            lock = RLock()
            _locks.add(weakref.ref(lock, _locks.discard))
            _own.lock = lock
    return _own.lock


def _others() -> list[RLock]:
    found = [reference() for reference in _locks.copy()]
    return [lock for lock in found if lock is not None and lock is not _own.lock]


def before_fork() -> None:
    """It holds none while it waits, since one thread may be waiting for another."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        after_fork()
        _door.acquire()
        if all(lock.acquire(blocking=False) for lock in _others()) or time.monotonic() > deadline:
            return
        after_fork()
        time.sleep(0.001)


def after_fork() -> None:
    """A repeat is harmless."""
    for lock in (*_others(), _door):
        if lock._is_owned():  # type: ignore[attr-defined]
            lock.release()
