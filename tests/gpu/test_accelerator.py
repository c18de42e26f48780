"""What holds on any of torch's accelerators."""

import gc
import re

import pytest
import torch
from cuda_tools import KIND, kernels, nvidia
from helpers import ROOT, MiB, allocated, child, filled, pattern, python, read

import device_contexts
import memory
from memory.testing import check_backend

streams = pytest.mark.skipif(KIND not in ("cuda", "xpu"), reason="needs CUDA, ROCm or XPU")


def test_every_place_conforms(ctx, both_devices):
    places = device_contexts.places()
    assert ctx.place in places
    for place in places:
        check_backend(place)


@kernels
@streams
def test_a_block_is_not_reused_under_another_streams_kernels(ctx):
    data, side = pattern(MiB), ctx.new_stream()
    source, target = filled(ctx.place, data), ctx.empty(MiB).zero_()
    busy = torch.zeros(8192, 8192, device=KIND)
    with side:
        busy @ busy, target + 0  # a kernel's first launch loads it, and waits for the device
    _spare = [ctx.empty(MiB) for _ in range(4)]
    del _spare
    ctx.synchronize()
    with side:
        for _ in range(20):
            busy @ busy
        torch.add(source.tensor(torch.uint8), 0, out=target)
    memory.record_stream(source.tensor(torch.uint8)[5:], side)
    source.free()
    _overwriting = [ctx.empty(MiB).zero_() for _ in range(4)]
    assert not side.record_event().query(), "the race was not set up"
    side.synchronize()
    assert read(target) == data


@streams
def test_torchs_figures_and_properties_agree_with_torch(ctx):
    module = torch.get_device_module(KIND)
    with memory.measure(ctx.place, "torch_allocated") as scope:
        torch.empty(16 * MiB, device=KIND)
    assert (scope.peak, scope.delta) == (64 * MiB, 0)
    assert memory.stat_current("torch_reserved", KIND) == module.memory_reserved()
    assert ctx.info.total_memory == module.get_device_properties(0).total_memory
    assert ctx.summary().startswith(f"{KIND}:0: {module.get_device_name(0)}. Memory: ")


@streams
def test_info_is_a_constant_under_compile(gpu):
    compiled = torch.compile(
        lambda x: x[: device_contexts.info().warp_size], fullgraph=True, backend="eager"
    )
    assert len(compiled(torch.ones(100, device=KIND))) == gpu.info.warp_size


def test_running_out_is_our_error_and_the_device_goes_on(ctx):
    for nbytes in (1 << 44, 2**63 - 1):
        with pytest.raises(memory.OutOfMemoryError, match="Cause: the device"):
            ctx.empty(nbytes)
    assert read(filled(ctx.place, b"abc")) == b"abc"


def test_a_buffer_grows_within_its_limit_and_a_cycle_is_collected(ctx):
    memory.set_limit(ctx.place, 10 * MiB)
    cycle = [ctx.buffer(6 * MiB)]
    held = cycle[0].tensor(torch.uint8)
    assert memory.place_of(held) is ctx.place
    with pytest.raises(memory.OutOfMemoryError):
        cycle[0].resize(7 * MiB)
    del held
    cycle[0].resize(7 * MiB)
    cycle[0].on_free(cycle.clear)
    del cycle
    gc.collect()
    assert allocated(ctx.place) == 0


@kernels
@pytest.mark.parametrize("example", ["overlap.py", "framework_core.py"])
def test_the_examples_run(example):
    result = python(ROOT / "examples" / example)
    assert (result.returncode, f"{KIND}:0" in result.stdout) == (0, True), result.stderr


@nvidia
def test_the_cuda_examples_in_the_docs_print_what_is_shown():
    page = (ROOT / "docs/devices.md").read_text()
    examples = re.findall(r"^```py\n(.*?)^```\n\n```text\n(.*?)^```", page, re.M | re.S)
    assert len(examples) == page.count("```py\n") > 0
    for code, shown in examples:
        assert child(code) == shown.strip()
