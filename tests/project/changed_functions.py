"""Uses each feature, and prints the functions of other libraries that are no longer the same."""

import importlib
import multiprocessing.reduction
import sys

import numpy
import torch
import torch._dynamo
import torch.utils.data

import memory
from memory import _patches

PUBLIC = {"torch.storage.UntypedStorage": "torch.UntypedStorage"}


def functions():
    found = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] not in ("torch", "numpy", "multiprocessing", "os"):
            continue
        for name, value in list(vars(module).items()):
            path = f"{module_name}.{name}"
            if issubclass(type(value), type) and value.__module__ == module_name:
                path = PUBLIC.get(path, path)
                found |= {
                    f"{path}.{key}": each for key, each in vars(value).items() if callable(each)
                }
            if callable(value):
                found[path] = value
    return found


assert multiprocessing.reduction
for patch in _patches.ALL:
    importlib.import_module(patch.module)
before = functions()
memory.init(spill="/var/tmp")
with memory.install(loaders=True), memory.record(stacks=True):
    block = memory.alloc("shared", 64)
    held = block.tensor(torch.int32, 2), block.tensor(torch.int32, 4), numpy.ones(5)
    for name, now in functions().items():
        is_ours = type(now).__module__.startswith("memory")
        if before.get(name, now) is not now or is_ours:
            print(name)
