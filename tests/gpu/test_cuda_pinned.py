"""Pinned memory beside a real driver's streams, forks and errors."""

import os

import numpy as np
import pytest
import torch
from cuda_tools import (
    delay,
    gpu_child,
    memcpy,
    nvidia,
    paused,
    planned_error,
    simulated,
    simulator,
    take_faults,
)
from helpers import MiB, eventually, filled, pattern, read, reserved

import memory

pytestmark = nvidia


@pytest.fixture(params=["pool", "direct"])
def gpu(request, gpu):
    memory.init(strategy={"pinned": request.param})
    memory.alloc("pinned", 1).tensor(None)  # torch's streams are made now, and not under a pause
    return gpu


@pytest.mark.parametrize("stream", ["default", "side", "urgent"])
@pytest.mark.parametrize("nbytes", [1000, 4 * MiB])
def test_a_freed_block_waits_for_torchs_upload_on_any_stream(gpu, stream, nbytes):
    side = gpu.stream if stream == "default" else gpu.new_stream(-(stream == "urgent"))
    staged, target = filled("pinned", data := pattern(nbytes)).tensor(None), gpu.empty(nbytes)
    assert staged.is_pinned()
    assert memory.device_info("pinned").page_locked
    with paused(side):
        side.launch(target.copy_, staged, True)
        del staged
        _overwriting = [filled("pinned", bytes(nbytes)) for _ in range(3)]
    side.synchronize()
    assert read(target) == data


def test_exported_blocks_come_back_into_use():
    memory.init()
    memory.init_devices(["cuda"])
    for _ in range(300):
        memory.alloc("pinned", MiB).tensor(None)
    assert memory.stat_peak("reserved", "pinned") <= 4 * MiB
    assert eventually(lambda: memory.release("pinned") == reserved("pinned") == 0)


READERS = {
    "buffer": lambda block: bytes(block.view()),
    "dlpack": lambda block: np.from_dlpack(block).tobytes(),
    "tensor": lambda block: block.tensor(None).numpy().tobytes(),
    "copy": read,
}


@pytest.mark.parametrize("reader", READERS)
def test_the_host_reads_a_block_for_a_stream_once_that_has_written_it(gpu, reader):
    side, source = gpu.new_stream(), filled(gpu.place, data := pattern(1000))
    block = filled("pinned", bytes(1000), stream=side)
    delay(side)
    memory.copy(block, source, stream=side)
    assert READERS[reader](block) == data


def test_that_holds_for_other_writers_and_a_tensor_does_not_wait_for_them(gpu):
    side, source = gpu.new_stream(), filled(gpu.place, data := pattern(1000))
    block = memory.alloc("pinned", 1000, stream=side)
    with paused(side):
        assert block.tensor(None).data_ptr() == block.ptr
    delay(side)
    memcpy(block.ptr, source.ptr, 1000, side.native.cuda_stream)
    assert bytes(block.view()) == data


def test_a_free_neither_blocks_nor_ruins_a_capture(gpu):
    blocks, x = [memory.alloc("pinned", 40 * MiB) for _ in range(2)], gpu.empty(4)
    with paused(gpu.new_stream()):
        blocks.pop()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.clone()
        blocks.pop()
        memory.release("pinned")
    assert reserved("pinned") >= 40 * MiB
    memory.release("pinned")
    assert reserved("pinned") == 0


def test_unpinning_is_not_put_off_for_ever(gpu):
    for size in range(20, 60):
        memory.alloc("pinned", size * MiB)
    assert memory.stat_peak("reserved", "pinned") <= 250 * MiB


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_uploads_see_the_parents_writes_after_a_fork_and_the_child_reuses_nothing(gpu):
    block, cached = filled("pinned", b"old"), memory.alloc("pinned", 100)
    cached.free()
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            inherited = bytes(block.view())
            block.free()
            with pytest.raises(RuntimeError, match="forked"):
                filled("pinned", b"bad")
            memory.release("pinned")
            os.read(reader, 1)
            os._exit(inherited not in (b"old", b"new"))
        finally:
            os._exit(2)
    memory.copy(block, b"new")
    uploaded = read(block.tensor(None).cuda())
    os.write(writer, b"x")
    assert (uploaded, os.waitpid(pid, 0)[1], read(block)) == (b"new", 0, b"new")


def test_a_failed_pin_does_not_spoil_the_next_kernel(gpu):
    block = memory.alloc("pinned", MiB)
    with pytest.raises(memory.BackendError, match="cudaHostRegister"):
        memory.get_backend("cuda").pin(block.ptr, MiB)
    torch.ones(2, device="cuda")
    assert not simulator or take_faults() == ["cudaHostRegister: pins a range twice"]


@simulated
@pytest.mark.parametrize("code", [2, 304])
def test_no_room_to_pin_is_retried_and_then_our_error(gpu, code):
    with planned_error("cudaHostRegister", code, times=2):
        with memory.alloc("pinned", 64 * MiB + 1):
            assert simulator.simulated_registered_bytes() == 66 * MiB
        memory.release("pinned")
    with planned_error("cudaHostRegister", code, times=100), pytest.raises(memory.OutOfMemoryError):
        memory.alloc("pinned", 1)
    with planned_error("cudaHostRegister", 1), pytest.raises(memory.BackendError, match="error 1"):
        memory.alloc("pinned", 1)
    assert reserved("pinned") == 0
    torch.ones(2, device="cuda")


def test_blocks_that_outlive_the_table_or_the_program_end_quietly():
    code = """
        memory.init()
        kept = [filled("pinned", b"a").tensor(None), device_contexts.get().empty(3)]
        kept.append(memory.Buffer("cuda", 5, max_nbytes=GiB).alloc(5))
        dropped = filled("pinned", bytes(5 * MiB))
        memory.shutdown()
        del dropped
        print(kept[0].cuda().item())
    """
    assert gpu_child(code) == "97"


def test_exported_blocks_do_not_pile_up_behind_a_slow_stream(gpu):
    delay(gpu.new_stream(), 2)
    for _ in range(100):
        memory.alloc("pinned", 4 * MiB).tensor(None)
    assert memory.stat_peak("reserved", "pinned") < 150 * MiB
