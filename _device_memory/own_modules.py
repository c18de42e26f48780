"""Loading the library into a program that has not asked for it, and may use any name itself.

Inside `with own_modules:` an import gives the installed module, whatever lies beside the program.
Afterwards each module that this has loaded is hidden. The program's import of that name is looked
up as it would be without us, and gets the hidden module only if it leads to the same file.
"""

import os
import sys
from _thread import get_ident
from importlib.machinery import ModuleSpec, PathFinder

from _device_memory import ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_NEEDED = {*sys.stdlib_module_names, "memory", "attr", "attrs", "psutil"}
_THE_PROGRAMS = ("numpy", "torch")  # the library must work on the very ones that it has


class _Unhide:
    """A loader for a module that is loaded already."""

    def __init__(self, real: "Any", hidden: "dict[str, ModuleType]") -> None:
        self._real, self._hidden = real, hidden

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: "ModuleType") -> None:
        name = stand_in.__name__
        if name in self._hidden:
            sys.modules[name] = self._hidden.pop(name)
        else:  # the program has kept the spec, and runs it a second time
            self._real.exec_module(stand_in)


class _OwnModules:
    def __init__(self) -> None:
        given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        the_users = {os.path.abspath(each) for each in given} | {""}
        self._installed = [each for each in sys.path if each not in the_users]
        self._threads: list[int] = []  # those that are inside
        self._hidden: dict[str, ModuleType] = {}
        self._loaded: set[str] = set()  # the names to hide
        self._displaced: dict[str, ModuleType] = {}  # the program's

    def __enter__(self) -> None:
        self._threads.append(get_ident())
        if len(self._threads) > 1:
            return
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        clashes = {name for name in _NEEDED & sys.modules.keys() if self._is_another(name)}
        clashes |= self._hidden.keys() & sys.modules.keys()
        for name, module in sys.modules.copy().items():
            is_part = name.partition(".")[0] in clashes and not self._is_installed(module)
            if name in clashes or is_part:
                self._displaced[name] = sys.modules.pop(name)
        self._loaded = set(self._hidden)
        sys.modules.update(self._hidden)
        self._hidden.clear()

    def __exit__(self, *exception: object) -> None:
        self._threads.remove(get_ident())
        if self._threads:
            return
        for name in (self._loaded | self._displaced.keys()) & sys.modules.keys():
            self._hidden[name] = sys.modules.pop(name)
        sys.modules.update(self._displaced)
        for name, module in self._displaced.items():
            self._make_way(name, getattr(module, "__path__", None))
        self._displaced.clear()

    def has_displaced(self, name: str) -> bool:
        return name in self._displaced

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if path is not None or name in sys.builtin_module_names or name in _THE_PROGRAMS:
            return None
        if get_ident() in self._threads:
            self._loaded.add(name)
            return self._find_installed(name)
        if name not in self._hidden or (spec := self._find_as_usual(name)) is None:
            return None
        if _file_of(spec) == _file_of(getattr(self._hidden[name], "__spec__", None)):
            spec.loader = _Unhide(spec.loader, self._hidden)  # type: ignore[assignment]
        else:
            self._make_way(name, spec.submodule_search_locations)
        return spec

    def _find_installed(self, name: str) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [ROOT] if name == "memory" else self._installed)

    def _find_as_usual(self, name: str) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, None)):
                return spec
        return None

    def _is_installed(self, module: "ModuleType") -> bool:
        file = getattr(module, "__dict__", {}).get("__file__")
        ours = os.path.join(ROOT, "memory", "")
        return isinstance(file, str) and file.startswith((ours, *self._installed))

    def _is_another(self, name: str) -> bool:
        module = sys.modules.get(name)
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if module is None or spec is None or spec.origin in ("built-in", "frozen"):
            return False
        if name != "memory" and self._is_installed(module):
            return False
        installed = self._find_installed(name)
        return installed is not None and _file_of(installed) != _file_of(spec)

    def _make_way(self, package: str, folders: "list[str] | None") -> None:
        """Our submodules stay in sight, for our own later imports, unless the program's package
        of the same name has such submodules too."""
        for name, module in sys.modules.copy().items() if folders else ():
            parts = name.split(".")
            if parts[0] == package and len(parts) > 1 and self._is_installed(module):
                its = PathFinder.find_spec(parts[1], folders)
                if its is not None and name not in self._displaced:
                    self._hidden[name] = sys.modules.pop(name)


def _file_of(spec: ModuleSpec | None) -> str | None:
    return os.path.realpath(spec.origin) if spec and spec.origin else None


own_modules = _OwnModules()
