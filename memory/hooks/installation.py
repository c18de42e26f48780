"""install(): ordinary CPU tensors and arrays on the cpu pool, and the other switches."""

from __future__ import annotations

import ctypes
import functools
import os
import warnings
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, Self

from memory import _patches
from memory._errors import BackendError, InvalidTypeError, StateError
from memory._forks import no_fork
from memory._native import hooks as native
from memory._native.pool import Pool
from memory._native.signals import enter_open_scope
from memory.allocators.facade import Facade
from memory.hooks.device_tensors import DeviceTensors
from memory.interface.place import CPU
from memory.interface.signals import restarted
from memory.interface.threads import ProcessLock

_SWITCHES = ("torch", "numpy", "devices", "loaders")
# Each is called with the switches that are on, whenever those may have changed.
observers: list[Callable[[list[str]], None]] = []


class Installation:
    """One call of install(). Leaving its `with` block undoes that call alone."""

    def __init__(self, hooks: Hooks, wanted: dict[str, bool]) -> None:
        self._hooks, self.wanted = hooks, wanted

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...
    else:
        __enter__ = enter_open_scope

    @restarted
    def __exit__(self, *exception: object) -> None:
        self._hooks.uninstall(self)

    def __repr__(self) -> str:
        return f"<install() for {', '.join(filter(self.wanted.get, _SWITCHES)) or 'nothing'}>"


class Hooks:
    def __init__(self, facade: Facade, load_loaders: Callable[[], Callable[[bool], None]]) -> None:
        self._arenas, self._facade, self._load_loaders = facade.arenas, facade, load_loaders
        self._lock = ProcessLock()
        self._active: list[Installation] = []
        self._device_tensors = DeviceTensors(facade.arenas)
        self._switch_loaders: Callable[[bool], None] | None = None

    def install(self, torch: bool, numpy: bool, devices: bool, loaders: bool) -> Installation:
        wanted = dict(zip(_SWITCHES, (torch, numpy, devices, loaders), strict=True))
        for name, value in wanted.items():
            if not isinstance(value, bool):
                raise InvalidTypeError(f"{name} must be True or False, got {value!r}")
        arena = self._arenas.get(CPU)
        pool = arena.strategy.host_pool()
        on_cpu = torch or numpy or not (devices or loaders)
        if on_cpu and (pool is None or self._facade.is_supplied(CPU)):
            found = repr(arena.strategy.name) if pool is None else "an allocator of yours"
            raise StateError(f"install() needs the strategy 'pool' on cpu, which has {found}")
        with self._lock():
            if devices:
                self._device_tensors.prepare()
            for package in filter(wanted.get, ("torch", "numpy")):
                register(package)
            if loaders:
                self._switch_loaders = self._load_loaders()
            arena.claimed |= on_cpu
        installation = Installation(self, wanted)
        try:
            with self._lock():
                self._active.append(installation)
                self.switch()
        except BaseException:  # an interrupt: the caller will never get the scope
            self.uninstall(installation)
            raise
        return installation

    @restarted
    def uninstall(self, only: Installation | None = None) -> None:
        with self._lock():
            kept = [each for each in self._active if only is not None and each is not only]
            if kept != self._active:
                self.switch(kept)
                self._active = kept

    def switch(self, active: list[Installation] | None = None) -> None:
        active = self._active if active is None else active
        on = [name for name in _SWITCHES if any(each.wanted[name] for each in active)]
        pool = self._arenas.get(CPU).strategy.host_pool()
        if pool is None and ("torch" in on or "numpy" in on):  # under `run`, after a later init()
            text = "tensors and arrays are no longer counted, since cpu has the strategy 'direct'"
            warnings.warn(text, RuntimeWarning, 1)
        route(pool, on)
        self._device_tensors.switch("devices" in on)
        if self._switch_loaders is not None:
            self._switch_loaders("loaders" in on)
        for observer in observers:
            observer(on)


def register(package: str) -> None:
    """Puts our hook into "torch" or "numpy". It does nothing until `route` gives it a pool."""
    if package == "torch":
        _register_with_torch()
    else:
        _register_with_numpy()


def route(pool: Pool | None, packages: Collection[str]) -> None:
    """The requests of these packages go to the pool, and those of the other do not."""
    huge_pages = os.environ.get("THP_MEM_ALLOC_ENABLE") == "1"
    native.hook_torch(pool if "torch" in packages else None, huge_pages)
    native.hook_numpy(pool if "numpy" in packages else None)
    if "torch" in packages:
        _patches.NEW_STORAGE.apply(_new_storage)
    else:
        _patches.NEW_STORAGE.remove()


@functools.cache
def _register_with_torch() -> int:
    """Gives the address of our c10::Allocator."""
    with no_fork():
        from memory._shims import shim

    register = shim.load().dm_register
    register.argtypes, register.restype = [ctypes.c_void_p], ctypes.c_void_p
    address: int | None = register(native.torch_api_address())
    if not address:
        raise BackendError("another library has claimed torch's CPU allocator with a priority")
    return address


def _new_storage(original: Any, cls: type, /, *args: Any, **options: Any) -> Any:
    """`UntypedStorage(n)`, and so deepcopy and unpickling, name torch's built-in allocator."""
    import torch

    device = options.get("device")
    if "allocator" not in options and (device is None or torch.device(device).type == "cpu"):
        options.pop("device", None)
        options["allocator"] = _register_with_torch()
    return original(cls, *args, **options)


@functools.cache
def _register_with_numpy() -> None:
    with no_fork():
        from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

    native.wrap_numpy_default(_multiarray_umath._ARRAY_API, _multiarray_umath._get_madvise_hugepage)
