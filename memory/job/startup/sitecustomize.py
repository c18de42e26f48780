"""Run by each Python that descends from a job, which has put this folder on PYTHONPATH.

The process joins the job when it first imports NumPy, torch or the library. Until then it pays
nothing, and the job samples it from outside. Any Python may get here, so this is plain code.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_IMPORTING = "memory._importing"
_imported = []  # type: list[object]


def _join():
    # type: () -> None
    import importlib.util

    if _imported:
        return
    _imported.append(True)
    # The program may have a `memory` of its own, or belong to another environment.
    spec = importlib.util.find_spec("memory")
    origin = os.path.realpath((spec and spec.origin) or os.devnull)
    if origin == os.path.realpath(os.path.join(_PACKAGE, "__init__.py")):
        try:
            from memory.job.descendant import join_job
        except ImportError:  # it was built for another Python
            return
        join_job()


def _wait_for_imports():
    # type: () -> None
    import importlib.util

    path = os.path.join(_PACKAGE, "_importing.py")
    spec = importlib.util.spec_from_file_location(_IMPORTING, path)
    if spec and spec.loader:
        importing = sys.modules[_IMPORTING] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(importing)
        for package in ("numpy", "torch", "memory"):
            importing.when_imported(package, _join)


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
if tuple(sys.version_info) >= (3, 11) and "_DEVICE_MEMORY_JOB" in os.environ:
    _wait_for_imports()

# The one that this has hidden takes its place.
_own = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _own)
