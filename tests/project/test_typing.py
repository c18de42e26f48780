"""Strict mypy over code as users write it: the examples of the docs, and mistakes."""

import re

import attrs
import pytest
from helpers import ROOT, python, unsanitized
from pages import examples

import memory
from memory.interface.options import InitOptions, Options

pytestmark = unsanitized
START = "import numpy, torch, device_contexts, memory\nctx = device_contexts.get()\n"
GOOD = """
def workspace(place: memory.PlaceLike, stream: memory.StreamLike | None = None) -> memory.Buffer:
    return memory.Buffer(place, stream=stream)

memory.init(limit={"cpu": "8GiB", memory.Place("cuda"): 5}, sim_devices=[("A", "sm_90", "1GiB")])
memory.init(strategy={"cuda": "pool"}, limit=None, idle_seconds=3, job_limit="90%")
ctx.new_stream().pause()
numpy.frombuffer(workspace(torch.device("cpu")).view(), numpy.uint8)
memoryview(workspace("cpu").view())
pointer: int = device_contexts.get(1).stream.ptr
"""
MISTAKES = [
    'memory.init(limt="8GiB")',
    'memory.init(strategy="pol")',
    "memory.init(limit=1.5)",
    'memory.alloc(1024, "cpu")',
    'memory.alloc("cpu", "1MiB")',
    "memory.install(loader=True)",
    'memory.stats("cpu").alocated',
    "memory.last_oom().requested",
    'memory.copy(b"", b"", stream="side")',
    'numpy.frombuffer(memory.alloc("cpu", 8))',
    'memory.alloc("cpu", 8).view().free()',
    'ctx.empty((2, 2), "float32")',
    "ctx.stream.pase()",
    'device_contexts.DispatchStub("f").register("cuda", arch="gfx942")',
    'memory.tag("step")(len)(1)',
]


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """mypy's, as (file, line, text). One run serves all, since reading torch takes it long."""
    folder = tmp_path_factory.mktemp("typed")
    (folder / "good.py").write_text(START + GOOD)
    (folder / "mistakes.py").write_text(START + "\n".join(MISTAKES))
    for name, (code, _) in examples("python|py").items():
        (folder / f"{name}.py").write_text(code)
    files = sorted(folder.iterdir())
    assert len(files) > 20
    # From the checkout, for its cache and its settings: strict, but for others' untyped calls.
    result = python("-m", "mypy", *files, cwd=ROOT, timeout=900)
    assert result.returncode == 1, result.stdout + result.stderr
    return re.findall(r"(\w+)\.pyi?:(\d+): error: (.*)", result.stdout)


def test_the_examples_pass(errors):
    assert [error for error in errors if error[0] != "mistakes"] == []


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_caught(errors, mistake):
    line = START.count("\n") + MISTAKES.index(mistake) + 1
    assert ("mistakes", str(line)) in [error[:2] for error in errors]


def test_the_typed_options_are_all_the_options():
    assert InitOptions.__annotations__.keys() == attrs.fields_dict(Options).keys()


def test_the_aliases_work_at_run_time():
    import typing

    import torch

    def annotated(place: memory.PlaceLike | None): ...

    assert torch.device in typing.get_args(typing.get_type_hints(annotated)["place"])
