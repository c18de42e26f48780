"""Every function of another library that we replace. docs/safety.md lists them for users.

Each stands where its library has no registration point. Importing this loads none of those.
"""

from __future__ import annotations

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any


class _Wrapper:
    """Another library may wrap it in turn, so it cannot always be taken off. It then passes on."""

    def __init__(self, patch: Patch, original: Any, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self.patch, self.original = patch, original
        self.function: Callable[..., Any] | None = function

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if (function := self.function) is None:
            return self.original(*args, **options)
        return function(self.original, *args, **options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a new process, as a spawned worker is."""
        return _in_new_process, (self.patch.module, self.patch.path, self.function)


def _in_new_process(module: str, path: str, function: Callable[..., Any] | None) -> Any:
    original = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    return original if function is None else functools.partial(function, original)


class Patch:
    def __init__(self, module: str, path: str) -> None:
        self.module, self.path = module, path
        self._wrapper: _Wrapper | None = None
        self._was_inherited = False
        ALL.append(self)

    def _owner_and_name(self) -> tuple[Any, str]:
        *owners, name = self.path.split(".")
        return functools.reduce(getattr, owners, importlib.import_module(self.module)), name

    def apply(self, function: Callable[..., Any]) -> None:
        """Have `function(original, ...)` called in its place. A repeat does nothing."""
        if self._wrapper is None:
            owner, name = self._owner_and_name()
            wrapper = _Wrapper(self, getattr(owner, name), function)
            is_inherited = name not in vars(owner)
            if self._wrapper is None:  # no other thread or handler runs from here to the call
                self._wrapper, self._was_inherited = wrapper, is_inherited
                setattr(owner, name, wrapper)

    def remove(self) -> None:
        if (wrapper := self._wrapper) is None:
            return
        wrapper.function = None
        owner, name = self._owner_and_name()
        if vars(owner).get(name) is wrapper and self._was_inherited:
            delattr(owner, name)
        elif vars(owner).get(name) is wrapper:
            setattr(owner, name, wrapper.original)
        self._wrapper = None


class Kernel:
    """One for an operator of torch's, at a key that every call passes. It is never taken off."""

    module = "torch"

    def __init__(self, operator: str) -> None:
        self._operator, self.path = operator, f"ops.aten.{operator}"
        self._library: Any = None
        ALL.append(self)

    def apply(self, function: Callable[..., Any]) -> None:
        import torch

        if self._library is None:
            self._library = torch.library.Library("aten", "IMPL")
            self._library.impl(self._operator, function, "BackendSelect", with_keyset=True)


ALL: list[Patch | Kernel] = []
GRAPH_CACHE = "torch._functorch._aot_autograd.autograd_cache"

NEW_STORAGE = Patch("torch", "UntypedStorage.__new__")
IS_SHARED = Patch("torch", "UntypedStorage.is_shared")
SHARE_MEMORY = Patch("torch", "UntypedStorage.share_memory_")
SHARE_CUDA = Patch("torch", "UntypedStorage._share_cuda_")
PIN_MEMORY = Patch("torch", "Tensor.pin_memory")
FORK = Patch("os", "fork")
START_PROCESS = Patch("multiprocessing.process", "BaseProcess.start")
REDUCE_TENSOR = Patch("torch", "Tensor.__reduce_ex__")
DEEPCOPY_TENSOR = Patch("torch", "Tensor.__deepcopy__")
RECORD_STREAM = Kernel("record_stream")
WORKER_LOOP = Patch("torch.utils.data._utils.worker", "_worker_loop")
GRAPH_CACHE_KEY = Patch(GRAPH_CACHE, "AOTAutogradCacheDetails.__init__")
COMPILED_ALIASES = Patch(
    "torch._functorch._aot_autograd.runtime_wrappers", "AOTSyntheticBaseWrapper.post_compile"
)
