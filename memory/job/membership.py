"""Joining and leaving the job. A process belongs to one at most, for as long as anyone holds it."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

from memory._errors import BackendError
from memory._importing import when_imported
from memory._native import job as native
from memory._native.signals import Ignoring
from memory.hooks import installation
from memory.interface.options import Options
from memory.interface.sizes import format_size, parse_size
from memory.interface.threads import ProcessLock
from memory.job import arrow, inheritance
from memory.shared.open_files import OpenFile


class _Process:
    lock = ProcessLock()
    holders: frozenset[object] = frozenset()
    founder: int | None = None  # the pid that started the job, which alone may raise its limit


def hold(holder: object, name: str | None = None, *, may_start: bool = True) -> bool:
    """Join the job that this process descends from, or else start one."""
    with _Process.lock():
        if not native.is_in_job():
            name = name or process_name()
            if not _join_inherited(name):
                if not may_start:
                    return False
                _start(name)
            _follow_imports()
        _Process.holders |= {holder}
    return True


def let_go(holder: object) -> None:
    with _Process.lock():
        if holder in _Process.holders:
            _Process.holders -= {holder}
            if not _Process.holders:
                native.leave_job()
                inheritance.hand_down_nothing()


def _join_inherited(name: str) -> bool:
    """The variable may have outlived its job, or have been copied to another machine."""
    with (
        Ignoring(OSError, KeyError, TypeError),
        OpenFile(*inheritance.inherited()["job"]).reached() as descriptor,
    ):
        native.join_job(descriptor, name)
        _Process.founder = None
    return native.is_in_job()


def _start(name: str) -> None:
    try:
        file = OpenFile.of(native.join_job(-1, name))
    except OSError as error:
        native.leave_job()
        raise BackendError(
            f"the job cannot be followed: {error}. That needs Linux with /proc mounted, one free "
            "file descriptor and one thread"
        ) from None
    _Process.founder = os.getpid()
    inheritance.hand_down_nothing()
    inheritance.hand_down(job=file)


@functools.cache
def _follow_imports() -> None:
    installation.observers.append(_hand_down_switches)
    when_imported("pyarrow", arrow.count_its_pool)
    when_imported("multiprocessing.util", _name_forks)


def _hand_down_switches(installed: list[str]) -> None:
    if native.is_in_job():
        inheritance.hand_down(installed=installed)


def _name_forks() -> None:
    from multiprocessing import util

    util.register_after_fork(_Process, lambda _: native.name_process(process_name()))


def process_name(program: str | None = None) -> str:
    """multiprocessing's name for it, or else its program's, with any rank."""
    process = sys.modules.get("multiprocessing.process")
    if process and (name := str(process.current_process().name)) != "MainProcess":
        return name
    if program is None:
        program = (sys.argv or [""])[0]
        if program == "-m" and "-m" in sys.orig_argv[:-1]:  # its packages are being imported
            program = sys.orig_argv[sys.orig_argv.index("-m") + 1]
    name = Path(program).name if program not in ("", "-c", "-m") else "python"
    return name if (own := rank()) is None else f"{name}, rank {own}"


def rank() -> str | None:
    found = os.environ.get("RANK", "")
    return found if found.isdecimal() and "WORLD_SIZE" in os.environ else None


class TableJob:
    """The options `job` and `job_limit` of one table."""

    def __init__(self, total_memory: Callable[[], int]) -> None:
        self._total_memory = total_memory

    def apply(self, options: Options, sets_limit: bool) -> None:
        if options.job or options.job_limit is not None:
            hold(self)
        if sets_limit and native.is_in_job():
            wanted = options.job_limit
            wanted = None if wanted is None else parse_size(wanted, "job_limit", self._total_memory)
            kept = native.set_job_limit(wanted, may_raise=_Process.founder == os.getpid())
            if kept is not None and kept != wanted:
                warnings.warn(
                    f"job_limit={options.job_limit!r} is ignored: the job has a limit of "
                    f"{format_size(kept)}, which this process cannot raise",
                    RuntimeWarning,
                    stacklevel=4,
                )
        if not options.job and options.job_limit is None:
            let_go(self)

    def close(self) -> None:
        if self in _Process.holders and native.is_in_job():
            native.set_job_limit(None, may_raise=_Process.founder == os.getpid())
        let_go(self)
