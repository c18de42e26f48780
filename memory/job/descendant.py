"""Setting the library up in a program that did not ask for it: under `run`, or below a job.

Nothing here may fail the program.
"""

from __future__ import annotations

import importlib.machinery
import json
import os
import sys
from collections.abc import Callable, Collection, Iterator

from _device_memory import ROOT
from memory import _lifecycle
from memory._errors import BackendError, Error, NotInitializedError, UnsupportedError
from memory._forks import no_fork
from memory._importing import when_imported
from memory._native import job as native
from memory._native.signals import Ignoring
from memory.allocators.arena import operator_limits
from memory.allocators.facade import standard_facade
from memory.interface import functions as api
from memory.interface.place import CPU
from memory.interface.sizes import format_size
from memory.job import inheritance, membership
from memory.job.guard import Guard


def join() -> Callable[[], None] | None:
    """Called by _device_memory/joining.py. Gives what to do at exit."""
    if not membership.hold(join, may_found=False):
        return None
    supervisors = native.supervisors()
    settings = json.loads(supervisors[-1][1]) if supervisors else {}
    membership.note_given_switches(given := settings.get("switches", ()))
    guard = Guard() if any(has_limit for _, _, has_limit, _ in supervisors) else None
    switches, totals = {*given, *inheritance.inherited_switches()}, None
    try:
        _lifecycle.init_unasked()
        if supervisors and membership.is_first():
            totals = _Totals()
            if (limit := settings["limit"]) is not None:
                api.set_limit(CPU, limit)
                operator_limits[CPU] = limit
        if any(records for _, _, _, records in supervisors):
            _record()
    except (Error, OSError) as error:
        _tell(f"its blocks are not counted in its job: {error}")
    # Only as they are imported, so that variables such as OMP_NUM_THREADS still take effect.
    when_imported("numpy", lambda: _install(switches, guard, "numpy"))
    when_imported("torch", lambda: _install(switches, guard, "torch", "loaders", "devices"))

    def finish() -> None:
        lines = totals.lines() if totals and membership.is_first() else ()
        native.say_goodbye("\n".join(lines))

    return finish


def _record() -> None:
    with no_fork():
        from memory.recording import cells, labelling, traces

    traces.warn_if_stacks_are_empty()
    cells.follow()
    native.record_with_stacks()
    if facade := standard_facade():
        labelling.start(_record, facade.arenas.get(CPU).ledger)


def _install(switches: Collection[str], guard: Guard | None, package: str, *more: str) -> None:
    wanted = {name: name in (package, *more) and name in switches for name in ("torch", "numpy")}
    wanted["loaders"] = "loaders" in more and "loaders" in switches and not _has_own_memory()
    things = "tensors" if package == "torch" else "arrays"
    try:
        if guard is not None:
            guard.add(package)
        with Ignoring(NotInitializedError):  # the program has shut the library down
            if any(wanted.values()):
                api.install(**wanted)
            if "devices" in more and "devices" in switches:
                _count_device_tensors()
    except BackendError as error:
        _tell(f"its {things} count as other memory, and cannot be refused or traced: {error}")
    except Error as error:
        _tell(f"its {things} are not counted as allocated: {error}")


def _has_own_memory() -> bool:
    """Then a loader's spawned worker would not find our code."""
    spec = importlib.machinery.PathFinder.find_spec("memory")
    ours = os.path.join(ROOT, "memory", "__init__.py")
    return bool(spec and spec.origin and os.path.realpath(spec.origin) != ours)


def _count_device_tensors() -> None:
    try:
        api.install(torch=False, numpy=False, devices=True)
    except (BackendError, UnsupportedError) as error:
        _tell(f"its ordinary device tensors are not counted: {error}")


def _tell(text: str) -> None:
    """Through the supervisor if there is one, since descriptor 2 may be any file by now."""
    text = f"{membership.process_name()} (pid {os.getpid()}): {text}"
    if native.supervisors():
        native.tell_obstacle(text)
    elif sys.__stderr__ is not None:
        with Ignoring(OSError, ValueError):
            sys.__stderr__.write(f"memory: warning: {text}\n")


class _Totals:
    """The first process's own figures, which `run` prints last."""

    def __init__(self) -> None:
        self._allocated, self._reserved = (api.counter(s, CPU) for s in ("allocated", "reserved"))
        self._whole_run = api.measure(CPU).__enter__()  # safe from the program's reset_peak
        self._before = self._allocated.current

    def lines(self) -> Iterator[str]:
        """The first names the process."""
        yield membership.process_name()
        yield (
            f"cpu peak {format_size(self._before + self._whole_run.peak)} allocated, "
            f"{format_size(self._reserved.peak)} reserved; "
            f"{format_size(self._allocated.current)} at exit"
        )
        if "torch" not in sys.modules:  # which counting the devices would load
            return
        with Ignoring(NotInitializedError):
            for place in (place for place in api.places() if not place.is_host):
                if (counter := api.counter("allocated", place)).peak:
                    peak, left = format_size(counter.peak), format_size(counter.current)
                    yield f"{place} peak {peak} allocated; {left} at exit"
