"""In a Python below a job: it joins when it first imports NumPy, torch or the library.

Until then it pays nothing, and the job counts it from outside. Only in a job that is being recorded
does it join at once, through native code alone, so that its objects are sampled.
"""

import atexit
import os
import sys
from importlib.machinery import (
    EXTENSION_SUFFIXES,
    ExtensionFileLoader,
    ModuleSpec,
    SourceFileLoader,
)

from _device_memory import ROOT
from _device_memory.own_modules import own_modules

_IMPORTING = "memory._importing"


class _State:
    has_tried = False
    early = None  # the module of src/cpython/early.cpp, if it has joined through that
    finish = None  # what a member does at exit


def wait_for_imports(recorded_jobs: list[tuple[int, ...]]) -> None:
    if _IMPORTING in sys.modules:  # Python may read a .pth file twice
        return
    importing = sys.modules[_IMPORTING] = type(sys)(_IMPORTING)
    importing.__file__ = os.path.join(ROOT, "memory", "_importing.py")
    SourceFileLoader(_IMPORTING, importing.__file__).exec_module(importing)
    importing.call_inside(own_modules)
    importing.when_imported("numpy", _join)
    importing.when_imported("torch", _join)
    importing.when_imported("memory", _join_if_ours)
    atexit.register(_finish)  # now, so that it runs after the program's own
    if recorded_jobs:
        _join_early(recorded_jobs)


def _join_early(jobs: list[tuple[int, ...]]) -> None:
    path = os.path.join(ROOT, "memory", "_native", f"libcore{EXTENSION_SUFFIXES[0]}")
    loader = ExtensionFileLoader("libcore", path)
    try:
        early = loader.create_module(ModuleSpec("libcore", loader, origin=path))
    except ImportError:  # it was built for another Python, or this is a subinterpreter
        return
    for address in jobs:
        early.join(*address)
    early.sample()
    _State.early = early  # type: ignore[assignment]


def stay_out() -> None:
    _State.has_tried = True
    if _State.early is not None:
        _State.early.leave()


def _join_if_ours() -> None:
    if not own_modules.has_displaced("memory"):
        _join()


def _join() -> None:
    if _State.has_tried:
        return
    _State.has_tried = True
    try:
        from memory.job import descendant
    except ImportError:  # it was built for another Python, or lacks a dependency here
        return
    _State.finish = descendant.join()  # type: ignore[assignment]


def _finish() -> None:
    if _State.finish is not None:
        with own_modules:
            _State.finish()
    elif _State.early is not None:
        _State.early.say_goodbye()
