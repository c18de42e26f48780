"""What we change in other libraries: all of it is listed, and lives with other wrappers."""

import re

import pytest
import torch
from helpers import ROOT, child, python

import memory
from memory import _patches

NAMES = {f"{each.module}.{each.path}" for each in _patches.ALL}
FUNCTIONS = [each for each in _patches.ALL if isinstance(each, _patches.Patch)]


def test_the_docs_list_every_patch():
    section = (ROOT / "docs/safety.md").read_text().split("## What is changed")[1].split("\n## ")[0]
    assert (
        set(re.findall(r"`(torch\.[\w.]+\.\w+|os\.fork|multiprocessing\.[\w.]+)`", section))
        == NAMES
    )


def test_no_other_function_is_replaced():
    result = python(ROOT / "tests/project/changed_functions.py")
    changed = set(result.stdout.split())
    unseen = {"torch.UntypedStorage._share_cuda_", "torch.ops.aten.record_stream"}  # need CUDA
    assert changed == NAMES - unseen, result.stderr


@pytest.mark.parametrize("patch", FUNCTIONS, ids=lambda each: each.path)
def test_a_patch_under_another_wrapper_goes_off_and_comes_on_again(patch, monkeypatch):
    patch, calls = _patches.Patch(patch.module, patch.path), []
    _patches.ALL.remove(patch)
    owner, name = patch._owner_and_name()
    monkeypatch.setattr(owner, name, lambda: calls.append("theirs"))

    def ours(original):
        calls.append("ours")
        original()

    patch.apply(ours)
    inner = getattr(owner, name)
    setattr(owner, name, lambda: (calls.append("third"), inner()))
    for step in (int, patch.remove, lambda: patch.apply(ours), patch.remove):
        step()
        getattr(owner, name)()
        calls.append("|")
    assert (
        " ".join(calls) == "third ours theirs | third theirs | ours third theirs | third theirs |"
    )


def test_uninstall_works_under_another_librarys_wrapper(cpu, monkeypatch):
    worker = torch.utils.data._utils.worker
    monkeypatch.setattr(worker, "_worker_loop", worker._worker_loop)
    memory.install(loaders=True)
    inner = worker._worker_loop
    worker._worker_loop = lambda *args: inner(*args)
    loader = torch.utils.data.DataLoader(torch.ones(8, 100), batch_size=4, num_workers=1)
    assert str(memory.place_of(next(iter(loader)))) == "shared"
    memory.uninstall()
    assert str(memory.place_of(next(iter(loader)))) == "cpu"


def test_waiting_for_an_import_leaves_its_spec_and_loader_as_they_were():
    code = """
        import importlib.util, pickle
        from memory._importing import when_imported
        when_imported("numpy", lambda: print("called"))
        pickle.loads(pickle.dumps(importlib.util.find_spec("numpy")))
        import numpy
        spec = pickle.loads(pickle.dumps(numpy.__spec__))
        print(type(spec.loader).__name__, numpy.__loader__ is numpy.__spec__.loader)
    """
    assert child(code) == "called\nSourceFileLoader True"
