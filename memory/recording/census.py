"""Labels an unchanged program's blocks with their roles and modules, while stacks are recorded.

Modules get no forward hook, which would slow them and change what torch.compile sees. An allocation
finds its module in its own frames, and src/record/census.hpp has this code name the modules.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim.optimizer import register_optimizer_step_post_hook

from memory import _torch_private
from memory._native import record as native
from memory._native.ledger import Ledger
from memory._native.signals import Ignoring
from memory.recording.tensor_labels import TensorLabels

_SHARE_OF_TIME = 0.005  # for labelling again what seldom changes from step to step
_DATA_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class Census:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._labels = ledger, TensorLabels(ledger)
        self._modules: dict[int, weakref.ref[nn.Module]] = {}
        self._owners: dict[int, str] = {}  # a module's path, by the id of its parameter
        self._states: dict[int, tuple[weakref.ref[Any], int]] = {}  # by the id of an optimizer
        self._next_full_step = 0.0
        self._hooks = [
            module_hooks.register_module_module_registration_hook(self._note_child),
            module_hooks.register_module_parameter_registration_hook(self._note_parameter),
            register_optimizer_step_post_hook(self._note_step),
        ]
        native.start_census(self._take, *_torch_private.module_call_and_backward_code())

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        native.stop_census()

    # These three are hooks, and must neither fail nor show in a compiled graph.

    def _note_child(self, module: nn.Module, name: str, child: object) -> None:
        if not torch.compiler.is_compiling():
            self._add(module)

    def _note_parameter(self, module: nn.Module, name: str, parameter: object) -> None:
        if not torch.compiler.is_compiling():
            self._add(module)
            with _looking():
                self._labels.put("parameters", type(module).__name__, parameter)

    def _note_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        start, owners, put = time.monotonic(), self._owners, self._labels.put
        states, in_full = None, False
        with _looking():
            states = weakref.ref(optimizer), len(getattr(optimizer, "state", None) or ())
            in_full = start > self._next_full_step or self._states.get(id(optimizer)) != states
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    path = owners.get(id(parameter), "")
                    put("gradients", path, parameter.grad if parameter.is_leaf else None)
                    if in_full:
                        put("parameters", path, parameter)
                        for value in optimizer.state.get(parameter, {}).values():
                            for each in value if isinstance(value, list | tuple) else (value,):
                                put("optimizer", path, each)
        native.note_step(self._ledger)
        if in_full and states:
            self._states[id(optimizer)] = states
            self._next_full_step = start + (time.monotonic() - start) / _SHARE_OF_TIME

    def _add(self, module: nn.Module) -> None:
        self._watch(module)
        native.note_module_change()

    def _watch(self, module: nn.Module) -> None:
        known = self._modules.get(id(module))
        if known is None or known() is not module:
            self._modules[id(module)] = weakref.ref(module, native.ForgetModule(module))

    def _take(self, running: nn.Module | None, program_waits: bool) -> None:
        """Gradients are read only while the program waits, since backward may be replacing them."""
        with _looking():
            if running is not None:
                self._watch(running)
                native.name_module(running, type(running).__name__, True)
                if not any(_torch_private.module_members(running)):
                    native.add_bare_class(type(running))
            owners: dict[int, str] = {}
            with self._labels.listing_all_parameters():
                for module, path in self._named_modules():
                    self._watch(module)
                    native.name_module(module, path, False)
                    _, parameters, buffers = _torch_private.module_members(module)
                    for buffer in buffers.values():
                        self._labels.put("other", path, buffer)
                    for parameter in parameters.values():
                        if parameter is not None and id(parameter) not in owners:
                            owners[id(parameter)] = path
                            self._labels.put("parameters", path, parameter)
                            if program_waits and parameter.is_leaf:
                                self._labels.put("gradients", path, parameter.grad)
            self._owners = owners

    def _named_modules(self) -> Iterator[tuple[nn.Module, str]]:
        """A model is named by its class, and its parts by their paths in it. Where those clash
        with an earlier model's, they start with the class too. torch's wrappers add nothing to a
        path, so that it is the same before and after a model is wrapped."""
        alive = []
        for key, reference in self._modules.copy().items():
            if (module := reference()) is not None:
                alive.append(module)
            elif self._modules.get(key) is reference:
                del self._modules[key]
        inner = {id(child) for each in alive for child in _children(each).values()}
        seen: set[int] = set()
        taken: set[str] = set()
        for root in (each for each in alive if id(each) not in inner):
            model = _unwrapped(root)
            name, number, parts = type(model).__name__, 1, _children(model).keys()
            while name in taken and parts:
                name = f"{type(model).__name__}#{(number := number + 1)}"
            prefix = f"{name}." if taken & parts else ""
            taken |= {name, *parts}
            yield from _walk(root, name, prefix, seen)


def _children(module: nn.Module) -> dict[str, nn.Module]:
    children = _torch_private.module_members(module)[0]
    return {name: child for name, child in children.items() if child is not None}


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    is_parallel = issubclass(type(module), _DATA_PARALLEL)
    names = ("module",) if is_parallel else _torch_private.WRAPPED_MODULE_NAMES
    return next((child for name, child in _children(module).items() if name in names), None)


def _unwrapped(module: nn.Module) -> nn.Module:
    return module if (wrapped := _wrapped_by(module)) is None else _unwrapped(wrapped)


def _walk(
    module: nn.Module, path: str, prefix: str, seen: set[int]
) -> Iterator[tuple[nn.Module, str]]:
    if id(module) not in seen:
        seen.add(id(module))
        yield module, path
        if (wrapped := _wrapped_by(module)) is not None:
            yield from _walk(wrapped, path, prefix, seen)
        for name, child in _children(module).items():
            yield from _walk(child, prefix + name, f"{prefix}{name}.", seen)


@contextlib.contextmanager
def _looking() -> Iterator[None]:
    """A program's oddity costs its labels, and never the program."""
    with (
        Ignoring(Exception),
        _torch_private.without_modes(),
    ):
        yield
