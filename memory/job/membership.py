"""Joining and leaving. A process is in its jobs for as long as anyone holds them."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

from _device_memory.startup import ancestors, find_jobs
from memory._errors import BackendError, InvalidValueError
from memory._forks import no_fork
from memory._importing import when_imported
from memory._native import job as native
from memory._native.signals import Ignoring
from memory.hooks import installation
from memory.interface.options import JOB_LEVELS, SPILL_LIMIT, Options
from memory.interface.sizes import format_size, parse_size
from memory.interface.threads import ProcessLock
from memory.job import arrow, inheritance, spilling


class _Process:
    lock = ProcessLock()
    holders: frozenset[object] = frozenset()
    first: int | None = None  # its pid, if it is the first Python of its job
    inherited_spill = b""  # the folder that its job had when it joined
    given_switches: Collection[str] = ()  # those that `run` turns on in every member


def hold(holder: object, *, may_found: bool = True) -> bool:
    """Join the jobs that this process descends from, or else found one."""
    with _Process.lock():
        if not _Process.holders or not native.is_in_job():
            _join_inherited()
            if not native.is_in_job():
                if not may_found:
                    return False
                _found()
            _follow_imports()
        _Process.holders |= {holder}
    return True


def let_go(holder: object) -> None:
    with _Process.lock():
        if holder in _Process.holders:
            _Process.holders -= {holder}
            if not _Process.holders:
                spilling.switch(b"")
                native.leave_jobs()
                inheritance.take_back_job(os.environ)


def is_first() -> bool:
    return _Process.first == os.getpid()


def note_given_switches(switches: Collection[str]) -> None:
    _Process.given_switches = switches


def _join_inherited() -> None:
    native.name_process(process_name())
    for address in () if native.is_in_job() else find_jobs():  # a recorded one has joined early
        with Ignoring(OSError):  # the variable may have outlived its job, or left its machine
            native.join_job(address, process_name())
    _Process.inherited_spill = native.spill_folder()
    spilling.switch(_Process.inherited_spill)
    supervisors = native.supervisors()
    is_top = bool(supervisors) and not _has_python_above(supervisors[-1][0])
    _Process.first = os.getpid() if is_top else None


def _has_python_above(supervisor: int) -> bool:
    for pid, _, _ in ancestors():
        if pid == supervisor:
            return False
        with Ignoring(OSError):
            if Path(os.readlink(f"/proc/{pid}/exe")).name.startswith("python"):
                return True
    return True


def _found() -> None:
    try:
        address = native.found_job(process_name())
    except OSError as error:
        raise BackendError(
            f"the job cannot be followed: {error}. That needs one thread, and 2 MiB of addresses"
        ) from None
    _Process.first = os.getpid()
    inheritance.take_back_job(os.environ)
    inheritance.hand_down_job(os.environ, address)


@functools.cache
def _follow_imports() -> None:
    installation.observers.append(_hand_down_switches)
    when_imported("pyarrow", arrow.count_its_pool)
    when_imported("multiprocessing.util", _name_forks)


def _hand_down_switches(installed: list[str]) -> None:
    if native.is_in_job():
        inheritance.hand_down_switches(n for n in installed if n not in _Process.given_switches)


def _name_forks() -> None:
    with no_fork():
        from multiprocessing import util

    util.register_after_fork(_Process, lambda _: native.name_process(process_name()))


def process_name() -> str:
    """multiprocessing's name for it, or else its program's, with any rank."""
    process = sys.modules.get("multiprocessing.process")
    if process and (name := str(process.current_process().name)) != "MainProcess":
        return name
    program = (sys.argv or [""])[0]
    if "-m" in sys.orig_argv[: -len(sys.argv)]:
        program = sys.orig_argv[-len(sys.argv)]
    name = Path(program).name if program not in ("", "-c", "-m") else "python"
    return name if (own := inheritance.rank()) is None else f"{name}, rank {own}"


class TableJob:
    """The options `job`, `job_limit`, `job_soft_limit` and `spill` of one table."""

    def __init__(self, total_memory: Callable[[], int]) -> None:
        self._total_memory = total_memory
        self._spill: str | None = None
        self._has_default_limit = False

    def apply(self, options: Options, changed: Collection[str]) -> None:
        sizes = {name: self._size(options, name) for name in JOB_LEVELS}
        limit, soft_limit = sizes.values()
        if limit is not None and soft_limit is not None and soft_limit >= limit:
            raise InvalidValueError(
                f"job_soft_limit must be below job_limit={options.job_limit!r}, "
                f"got {options.job_soft_limit!r}"
            )
        has_level = limit is not None or soft_limit is not None
        if is_wanted := options.job or options.spill is not None or has_level:
            hold(self)
        for name in (name for name in JOB_LEVELS if name in changed and native.is_in_job()):
            kept = native.set_job_level(name == "job_soft_limit", sizes[name], is_first())
            if kept is not None and kept != sizes[name]:
                warnings.warn(
                    f"{name}={getattr(options, name)!r} is ignored: the job has a limit of "
                    f"{format_size(kept)}, which this process cannot raise",
                    RuntimeWarning,
                    stacklevel=4,
                )
        self._has_default_limit &= "job_limit" not in changed
        self._spill_to(options.spill)
        if not is_wanted:
            let_go(self)

    def _spill_to(self, folder: str | None) -> None:
        if folder != self._spill:
            wanted = os.fsencode(folder or "") or _Process.inherited_spill
            native.set_spill_folder(wanted)
            spilling.switch(wanted)
            self._spill = folder
        if folder is not None and native.job_limit() is None:
            limit = parse_size(SPILL_LIMIT, "job_limit", self._total_memory)
            native.set_job_level(False, limit, is_first())
            self._has_default_limit = True
        elif folder is None and self._has_default_limit:
            native.set_job_level(False, None, is_first())
            self._has_default_limit = False

    def _size(self, options: Options, name: str) -> int | None:
        size = getattr(options, name)
        return None if size is None else parse_size(size, name, self._total_memory)

    def close(self) -> None:
        self._spill_to(None)
        for soft in (False, True) if self in _Process.holders else ():
            native.set_job_level(soft, None, is_first())
        let_go(self)
