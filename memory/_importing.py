"""Calls a function once the program has imported a package, without importing it ourselves.

_device_memory/joining.py loads this file alone, before the program starts, so it imports nothing.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager
    from importlib.machinery import ModuleSpec
    from typing import Any


class _Loader:
    """It stands in a spec only until the module runs, and leaves the real loader as it is."""

    def __init__(self, real: "Any") -> None:
        self._real = real

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._real, name)

    def __reduce__(self) -> "tuple[Any, ...]":
        import operator

        return operator.getitem, ([self._real], 0)

    def exec_module(self, module: "Any") -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        for function in _finder.waiting.pop(name, ()):
            if _finder.scope is None:
                function()
                continue
            with _finder.scope:
                function()


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], object]]] = {}
        self.scope: AbstractContextManager[object] | None = None
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            specs = (each.find_spec(name, path, target) for each in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


_finder = _Finder()


def when_imported(package: str, function: "Callable[[], object]") -> None:
    """Calls it now if the package is loaded."""
    if package in sys.modules and package not in _finder.waiting:  # or else it is being imported
        function()
        return
    _finder.waiting.setdefault(package, []).append(function)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def call_inside(scope: "AbstractContextManager[object]") -> None:
    """From now on each function that has waited is called inside this `with` block."""
    _finder.scope = scope
