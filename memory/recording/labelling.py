"""Runs the census for as long as any recording wants it, once the program has imported torch."""

from __future__ import annotations

import atexit
import functools
import sys
from typing import TYPE_CHECKING

from memory._forks import no_fork
from memory._importing import when_imported
from memory._native import ledger as native
from memory._native.record import take_census_now
from memory.interface.threads import ProcessLock

if TYPE_CHECKING:
    from memory.recording.census import Census


class _State:
    lock = ProcessLock()
    users: frozenset[object] = frozenset()
    census: Census | None = None
    waits_for_torch = False


def start(user: object, ledger: native.Ledger) -> None:
    """A new recording needs all labels again, so it gets a new census."""
    with _State.lock():
        _State.users |= {user}
        if not _State.waits_for_torch:
            _State.waits_for_torch = True
            when_imported("torch", functools.partial(_begin, ledger))


def _begin(ledger: native.Ledger) -> None:
    with no_fork():
        from memory.recording.census import Census

    with _State.lock():
        _State.waits_for_torch = False
        _close()
        if _State.users:
            _State.census = Census(ledger)
            atexit.register(_close_at_exit)


def refresh() -> None:
    """Before a recording is read."""
    if _State.census is not None and not sys.is_finalizing():
        take_census_now()


def stop(user: object) -> None:
    with _State.lock():
        _State.users -= {user}
        if not _State.users:
            _close()


def _close() -> None:
    if _State.census is not None:
        atexit.unregister(_close_at_exit)
        _State.census.close()
        _State.census = None


def _close_at_exit() -> None:
    """Its thread must not ask for the interpreter lock while Python shuts down."""
    refresh()
    with _State.lock():
        _close()
