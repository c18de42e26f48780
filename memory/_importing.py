"""Calls a function once the program has imported a package, without importing it ourselves.

job/startup/sitecustomize.py loads this file alone, so it imports nothing of ours.
"""

from __future__ import annotations

import importlib.util
import operator
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class _Loader:
    """It stands in a spec only until the module runs, and leaves the real loader as it is."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._real], 0)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        for function in _finder.waiting.pop(name, ()):
            function()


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
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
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
