"""Setting the library up in a program that did not ask for it: under `run`, or below a job."""

from __future__ import annotations

import sys
from collections.abc import Collection

from memory import _lifecycle
from memory._errors import BackendError, Error, NotInitializedError, StateError, UnsupportedError
from memory._importing import when_imported
from memory._native.signals import Ignoring
from memory.interface import functions as api
from memory.job import inheritance, job_recording, membership


def join_job() -> None:
    """Called by startup/sitecustomize.py. Nothing here may fail the program."""
    try:
        if not membership.hold(join_job, may_start=False):
            return
        settings = inheritance.inherited()
        switches = {*settings.get("always", ()), *settings.get("installed", ())}
        _lifecycle.init_unasked()
        install_on_import(switches, strict=False)
        job_recording.join(membership.process_name())
    except (Error, OSError) as error:
        say(f"the blocks of this process are not counted in its job: {error}")


def install_on_import(switches: Collection[str], strict: bool = True) -> None:
    """As the program imports NumPy and torch, so that the variables which it sets before that,
    such as OMP_NUM_THREADS, still take effect. `switches` are the arguments of `install`."""

    def install(*names: str) -> None:
        wanted = {
            name: name in names and name in switches for name in ("torch", "numpy", "loaders")
        }
        try:
            with Ignoring(NotInitializedError):  # the program has shut the library down
                if any(wanted.values()):
                    api.install(**wanted)
                if "devices" in names and "devices" in switches:
                    _count_device_tensors()
        except Error as error:
            if strict and not isinstance(
                error, StateError
            ):  # which the program's own set-up causes
                raise
            say(f"the tensors and arrays of this process are not counted in its job: {error}")

    inheritance.hand_down(always=sorted(switches))
    when_imported("numpy", lambda: install("numpy"))
    when_imported("torch", lambda: install("torch", "loaders", "devices"))


def _count_device_tensors() -> None:
    try:
        api.install(torch=False, numpy=False, devices=True)
    except (BackendError, UnsupportedError) as error:
        say(f"ordinary device tensors are not counted: {error}")


def say(text: str) -> None:
    if sys.__stderr__ is not None and not sys.__stderr__.closed:
        rank = "" if membership.rank() is None else f" (rank {membership.rank()})"
        sys.__stderr__.write(f"memory{rank}: {text}\n")
