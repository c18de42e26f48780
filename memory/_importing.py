"""Calls a function once the program has imported a package, without importing it ourselves.

job/startup/sitecustomize.py loads this file alone, so it imports nothing of ours.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], object]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    for function in self.waiting.pop(name, ()):
                        function()

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def when_imported(package: str, function: Callable[[], object]) -> None:
    """Calls it now if the package is loaded."""
    if package in sys.modules and package not in _finder.waiting:  # or else it is being imported
        function()
        return
    _finder.waiting.setdefault(package, []).append(function)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
