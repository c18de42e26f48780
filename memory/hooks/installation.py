"""install(): ordinary CPU tensors and arrays on the cpu pool, and the other switches."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import sys
import warnings
from typing import Any, Self

from memory import _torch_private
from memory._errors import BackendError, InvalidTypeError, StateError
from memory._native import pool as native
from memory.allocators.arenas import Arenas
from memory.allocators.facade import Facade
from memory.hooks.device_tensors import DeviceTensors
from memory.interface.place import CPU
from memory.interface.signals import entering, uninterrupted
from memory.interface.threads import ProcessLock
from memory.job import inheritance

_SWITCHES = ("torch", "numpy", "devices", "loaders")
_LOADERS = "memory.loader.workers"


class Installation:
    """One call of install(). Leaving its `with` block undoes that call alone."""

    def __init__(self, hooks: Hooks, wanted: dict[str, bool]) -> None:
        self._hooks, self.wanted = hooks, wanted

    @entering
    def __enter__(self) -> Self:
        return self

    @uninterrupted
    def __exit__(self, *exception: object) -> None:
        self._hooks.uninstall(self)

    def __repr__(self) -> str:
        return f"<install() for {', '.join(filter(self.wanted.get, _SWITCHES)) or 'nothing'}>"


class Hooks:
    def __init__(self, arenas: Arenas, facade: Facade) -> None:
        self._arenas, self._facade = arenas, facade
        self._lock = ProcessLock()
        self._active: list[Installation] = []
        self._device_tensors = DeviceTensors(arenas)

    def install(
        self,
        *,
        torch: bool = True,
        numpy: bool = True,
        devices: bool = False,
        loaders: bool = False,
    ) -> Installation:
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
            if torch:
                _register_with_torch()
            if numpy:
                _register_with_numpy()
            if loaders:
                importlib.import_module(_LOADERS)  # here, where Ctrl-C can end torch's import
            arena.claimed |= on_cpu
        installation = Installation(self, wanted)
        try:
            self._add(installation)
        except BaseException:  # an interrupt: the caller will never get the scope
            self.uninstall(installation)
            raise
        return installation

    @uninterrupted
    def _add(self, installation: Installation) -> None:
        with self._lock():
            self._active.append(installation)
            self.switch()

    @uninterrupted
    def uninstall(self, only: Installation | None = None) -> None:
        with self._lock():
            kept = [each for each in self._active if only is not None and each is not only]
            if kept != self._active:
                self._active = kept
                self.switch()

    def switch(self) -> None:
        pool = self._arenas.get(CPU).strategy.host_pool()
        torch = self._wants("torch")
        if pool is None and (torch or self._wants("numpy")):  # under `run`, after a later init()
            text = "tensors and arrays are no longer counted, since cpu has the strategy 'direct'"
            warnings.warn(text, RuntimeWarning, 1)
        native.hook_torch(pool if torch else None, os.environ.get("THP_MEM_ALLOC_ENABLE") == "1")
        native.hook_numpy(pool if self._wants("numpy") else None)
        if _register_with_torch.cache_info().currsize:
            _route_storages(torch)
        if native.is_in_job():
            inheritance.hand_down(installed=[name for name in _SWITCHES if self._wants(name)])
        self._device_tensors.switch(self._wants("devices"))
        if _LOADERS in sys.modules:
            from memory.loader import workers

            workers.switch(self._wants("loaders"))

    def _wants(self, name: str) -> bool:
        return any(each.wanted[name] for each in self._active)


@functools.cache
def _register_with_torch() -> int:
    """Gives the address of our c10::Allocator."""
    from memory._shims import shim

    register = shim.load().dm_register
    register.argtypes, register.restype = [ctypes.c_void_p], ctypes.c_void_p
    address: int | None = register(native.torch_api_address())
    if not address:
        raise BackendError("another library has claimed torch's CPU allocator with a priority")
    return address


def _route_storages(on: bool) -> None:
    """`UntypedStorage(n)`, and so deepcopy and unpickling, name torch's built-in allocator."""
    import torch

    storage: Any = torch.UntypedStorage
    if not on:
        if "__new__" in vars(storage):
            del storage.__new__
        return

    def new(cls: Any, *args: Any, **options: Any) -> Any:
        device = options.get("device")
        if "allocator" not in options and (device is None or torch.device(device).type == "cpu"):
            options.pop("device", None)
            options["allocator"] = _register_with_torch()
        return _torch_private.new_storage(cls, *args, **options)

    storage.__new__ = staticmethod(new)


@functools.cache
def _register_with_numpy() -> None:
    from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

    native.wrap_numpy_default(_multiarray_umath._ARRAY_API, _multiarray_umath._get_madvise_hugepage)
