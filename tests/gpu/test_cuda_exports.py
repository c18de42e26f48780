"""Tensors and other imports of our CUDA blocks."""

import io
import os
import sys

import pytest
import torch
from cuda_tools import gpu_child, kernels, nvidia
from helpers import MiB, allocated, filled, pattern, python, python_frames, read

import memory

pytestmark = nvidia


def test_exports_share_the_block(ctx):
    block = filled(ctx.place, b"abcd")
    imports = torch.from_dlpack(block), torch.as_tensor(block.view(), device=ctx.device)
    assert [each.data_ptr() for each in imports] == [block.ptr] * 2
    interface = block.view(1).__cuda_array_interface__
    assert [interface[key] for key in ("data", "shape", "stream")] == [(block.ptr + 1, 0), (3,), 1]
    memory.copy(imports[0], b"dcba")
    assert read(imports[1]) == b"dcba"
    del block
    assert allocated(ctx.place) == 4
    del imports
    assert allocated(ctx.place) == 0


def test_tensors_are_plain_and_autograd_hears_of_writes(ctx):
    block = filled(ctx.place, pattern(64))
    with torch.inference_mode():
        x = block.tensor(torch.float32, (2, 3), offset=8)
    assert (type(x), x.device, x.stride(), x.is_inference()) == (
        torch.Tensor,
        ctx.device,
        (3, 1),
        0,
    )
    assert (x.data_ptr(), read(x)) == (block.ptr + 8, pattern(64)[8:32])
    assert block.tensor(None, 0).device == ctx.empty(0).device == ctx.device
    torch.save(x, file := io.BytesIO())
    assert read(torch.load(io.BytesIO(file.getvalue()))) == read(x)
    loss = (x * torch.ones(3, device="cuda", requires_grad=True)).sum()
    memory.copy(block, b"x", dst_offset=8)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_blocks_share_torchs_cache(gpu):
    before = torch.cuda.memory_allocated()
    tensor = gpu.empty(MiB)[5:].detach()
    assert allocated(gpu.place) == torch.cuda.memory_allocated() - before == MiB
    del tensor
    assert allocated(gpu.place) == torch.cuda.memory_allocated() - before == 0


@pytest.mark.parametrize("strategy", ["torch", "pool"])
def test_the_hot_calls_run_no_python(ctx):
    buffer, staged, side = ctx.buffer(100), memory.alloc("pinned", 100), ctx.new_stream()
    for hot in (
        lambda: memory.alloc("cuda", 100),
        lambda: memory.alloc(ctx.place, 100, stream=side),
        lambda: ctx.empty((5, 5), torch.float16),
        lambda: buffer.alloc(100),
        lambda: buffer.view(8).tensor(torch.int32),
        lambda: ctx.current_stream(),
        lambda: memory.stat_current("allocated", "cuda"),
        lambda: memory.copy(buffer, staged, stream=side),
    ):
        assert python_frames(hot) == []


SEND = """
import sys, torch, torch.multiprocessing, memory
from helpers import MiB, allocated, filled, pattern
from gpu.cuda_tools import memcpy, paused

def receive(connection):
    tensor = connection.recv()
    connection.recv()
    connection.send(tensor.cpu().numpy().tobytes())
    del tensor
    torch.cuda.synchronize()
    connection.send("dropped")

if __name__ == "__main__":
    memory.init(strategy={"cuda": sys.argv[1]})
    ours, theirs = torch.multiprocessing.Pipe()
    process = torch.multiprocessing.get_context("spawn").Process(target=receive, args=(theirs,))
    process.start()
    theirs.close()
    first, block = memory.alloc("cuda", 1000), filled("cuda", pattern(2000))
    ours.send(block.tensor(torch.int32, offset=400)[10:])
    del block
    overwriting = [filled("cuda", bytes(2000)) for _ in range(3)]
    ours.send("read")
    assert (ours.recv(), ours.recv()) == (pattern(2000)[440:], "dropped")
    process.join()
    for queue in (memory.copy, None):  # torch no longer records the streams of what was sent
        sent, host = filled("cuda", b"abc").tensor(None), memory.alloc("pinned", 3)
        rebuild = sent.untyped_storage()._share_cuda_()
        torch.UntypedStorage._release_ipc_counter_cuda(*rebuild[4:6])
        with paused(side := torch.cuda.Stream()):
            if queue:
                queue(host, sent, stream=side)
            else:
                memcpy(host.ptr, sent.data_ptr(), 3, side.cuda_stream)
                memory.record_stream(sent, side)
            del sent
            overwriting += [filled("cuda", b"xyz") for _ in range(3)]
        side.synchronize()
        assert bytes(host.view()) == b"abc"
    del first, overwriting
    memory.release()
    assert allocated("cuda") == 0
"""


def test_a_tensor_crosses_to_another_process_and_outlives_its_sender(strategy, tmp_path):
    (tmp_path / "send.py").write_text(SEND)
    result = python(tmp_path / "send.py", strategy)
    assert result.returncode == 0, result.stderr


def test_torchs_stream_ordered_allocator_gets_whole_allocations():
    code = """
        memory.init(strategy="pool")
        with pytest.warns(RuntimeWarning, match="takes the strategy 'torch' in place of 'pool'"):
            ctx = device_contexts.get()
        blocks, side = [filled("cuda", b"abcd") for _ in range(2)], ctx.new_stream()
        blocks[1].tensor(None, offset=1).record_stream(side.native)
        memory.copy(blocks[0], blocks[1].view(1), stream=side).synchronize()
        with pytest.raises(memory.UnsupportedError, match="cudaMallocAsync"):
            memory.install(devices=True)
        print(read(blocks[0]))
    """
    assert gpu_child(code, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync") == "b'bcdd'"


@kernels
def test_CuPy_reads_and_writes_a_block_on_its_own_stream(ctx):
    cupy = pytest.importorskip("cupy")
    block = filled(ctx.place, bytes(range(100)), stream=ctx.new_stream())
    with cupy.cuda.Stream(non_blocking=True) as stream:
        imports = cupy.from_dlpack(block), cupy.asarray(block.view())
        assert [each.data.ptr for each in imports] == [block.ptr] * 2
        imports[0][:] += 1
        stream.synchronize()
    assert read(block) == read(torch.from_dlpack(imports[1])) == bytes(range(1, 101))


@kernels
def test_JAX_reads_a_block(ctx, monkeypatch):
    monkeypatch.setitem(os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    block = filled(ctx.place, bytes(range(100)), stream=ctx.new_stream())
    array = jax.dlpack.from_dlpack(block)
    assert array.unsafe_buffer_pointer() == block.ptr
    assert read(torch.from_dlpack(array + 1)) == bytes(range(1, 101))


@kernels
def test_Triton_writes_a_block_and_a_cache_and_reads_pinned_memory(ctx, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    (tmp_path / "increment.py").write_text(
        "import triton, triton.language as tl\n"
        "@triton.jit\n"
        "def kernel(dst, src):\n"
        "    at = tl.arange(0, 64)\n"
        "    tl.store(dst + at, tl.load(src + at) + 1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    __import__("increment")
    source = filled("pinned", bytes(range(64))).tensor(None)
    for target in (ctx.empty(64), ctx.buffer(max_nbytes=MiB).alloc(64)):
        sys.modules["increment"].kernel[(1,)](target, source)
        assert read(target) == bytes(range(1, 65))


@pytest.mark.parametrize("offset", [0, 512])
def test_an_export_grows_off_its_block_and_the_handle_keeps_its_bytes(ctx, offset):
    block = filled(ctx.place, data := pattern(1024))
    grown = block.tensor(None, 256, offset).resize_(MiB)
    assert read(grown)[:256] == data[offset:][:256]
    memory.copy(grown, bytes(MiB))
    _overwriting = [filled(ctx.place, bytes(1024)) for _ in range(3)]
    assert read(block) == data
    del block, _overwriting
    assert memory.stats(ctx.place).allocated == 0


def test_the_shim_lets_go_of_a_block_as_soon_as_its_tensor_has_grown_off_it_with_no_python(ctx):
    allocated(ctx.place)
    _grown = ctx.empty(MiB).resize_(2 * MiB)
    assert allocated(ctx.place) == 0


def test_exports_alias_where_they_overlap_and_save_no_other_bytes(ctx):
    block = filled(ctx.place, data := pattern(MiB))
    x, y, other = (block.tensor(None, 100, offset) for offset in (1001, 1000, 0))
    with pytest.raises(RuntimeError, match="single memory location"):
        x.copy_(y)
    version = other._version
    memory.copy(x, x)
    assert (other._version, x._version) == (version, y._version)
    for tensor, expected in ((x, data[1000:1101]), (other, data[:100])):
        torch.save(tensor, file := io.BytesIO())
        assert bytes(torch.load(io.BytesIO(file.getvalue())).untyped_storage().cpu()) == expected
