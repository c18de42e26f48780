"""Blocks on CUDA are not reused, read or unmapped under a stream's work."""

import pytest
import torch
from cuda_tools import (
    call,
    delay,
    external_stream,
    gpu_child,
    memcpy,
    memset,
    nvidia,
    paused,
    simulated,
    two_devices,
)
from helpers import MiB, allocated, filled, pattern, read, reserved

import device_contexts
import memory

pytestmark = nvidia


def overwrite(ctx, nbytes):
    blocks = [memory.alloc(ctx.place, nbytes) for _ in range(4)]
    for block in blocks:
        memset(block.ptr, 0, nbytes, ctx.stream)
    return blocks


SOURCES = {
    "block": lambda block: block,
    "view": lambda block: block.view(),
    "tensor": lambda block: block.tensor(None),
    "import": lambda block: torch.from_dlpack(block),
    "ordinary": lambda block: block.tensor(None).clone(),
    "storage slice": lambda block: torch.empty(0, dtype=torch.uint8, device="cuda").set_(
        block.tensor(None).clone().untyped_storage()[:]
    ),
}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("through", ["copy", "record_stream"])
def test_memory_is_not_reused_under_another_stream(ctx, kind, through):
    data, side, target = pattern(MiB), ctx.new_stream(), ctx.empty(MiB)
    source = SOURCES[kind](filled(ctx.place, data))
    side.wait_stream(ctx.stream)
    with paused(side):
        if through == "copy":
            memory.copy(target, source, stream=side)
        else:
            address = source.data_ptr() if torch.is_tensor(source) else source.ptr
            memcpy(target.data_ptr(), address, MiB, side.native.cuda_stream)
            memory.record_stream(source, side.native)
        del source
        _ours = overwrite(ctx, MiB)
        _torchs = [torch.empty(MiB, dtype=torch.uint8, device="cuda") for _ in range(4)]
        for each in _torchs:
            memset(each.data_ptr(), 0, MiB, ctx.stream)
    side.synchronize()
    assert read(target) == data


@pytest.mark.parametrize("make", [bytearray, lambda data: filled("pinned", data), "torch"])
def test_a_queued_upload_keeps_its_source_and_runs_behind_the_current_stream(ctx, make):
    if make == "torch":
        make = lambda data: torch.frombuffer(bytearray(data), dtype=torch.uint8).pin_memory()  # noqa: E731
    data, side, target = pattern(1000), ctx.new_stream(), memory.alloc(ctx.place, 1000)
    delay(ctx.stream)
    memset(target.ptr, 0, 1000, ctx.stream)
    event = memory.copy(target, make(data), stream=side)
    _overwriting = [make(bytes(1000)) for _ in range(10)]
    event.synchronize()
    assert (event.query(), read(target)) == (True, data)


@pytest.mark.parametrize("kind", ["block", "view", "tensor"])
def test_a_copy_with_no_stream_waits_for_the_blocks_own(ctx, kind):
    side = ctx.new_stream()
    block = filled(ctx.place, bytes(100), stream=side)
    source = SOURCES[kind](block)
    delay(side)
    memset(block.ptr, 7, 100, side)
    assert read(source) == bytes([7] * 100)


@pytest.mark.parametrize("consumer", ["omitted", None, 1, 2, "handle"])
def test_a_dlpack_consumer_runs_behind_the_blocks_stream(ctx, consumer):
    own, other = ctx.new_stream(), ctx.new_stream().native.cuda_stream
    block, result = filled(ctx.place, bytes(100), stream=own), memory.alloc("pinned", 100)
    options = (
        {} if consumer == "omitted" else {"stream": other if consumer == "handle" else consumer}
    )
    delay(own)
    memset(block.ptr, 7, 100, own)
    imported = torch.from_dlpack(block.__dlpack__(**options))
    memcpy(result.ptr, imported.data_ptr(), 100, options.get("stream") or 0)
    assert call("cudaStreamSynchronize", options.get("stream") or 0) == 0
    assert bytes(result.view()) == bytes([7] * 100)


def test_a_dlpack_consumer_may_opt_out_and_cannot_name_stream_0(gpu):
    own = gpu.new_stream()
    block = memory.alloc(gpu.place, 100, stream=own)
    with paused(own):
        block.__dlpack__(stream=-1)
        gpu.stream.synchronize()
    for bad in (0, -2, "1", True):
        with pytest.raises(memory.InvalidValueError, match=f"no stream {bad!r}"):
            block.__dlpack__(stream=bad)


def test_torch_streams_map_to_ours(ctx):
    side = ctx.new_stream(priority=-1)
    plain = torch.Stream(side.native.stream_id, 0, side.native.device_type)
    for _ in range(2):  # the second time natively
        block = memory.alloc(ctx.place, 8, stream=plain)
        assert (side.priority, memory.in_same_stream(block, side)) == (-1, True)
        assert not memory.in_same_stream(block, ctx.stream.native)
        with torch.cuda.stream(side.native):
            assert ctx.current_stream() is side
            assert memory.in_same_stream(memory.alloc("cuda", 8), side)
            assert memory.in_same_stream(ctx.empty(8), ctx.stream)
        assert memory.in_same_stream(memory.alloc("cuda", 8), ctx.stream)


def test_torch_gives_a_block_for_a_stream_from_that_streams_cache(gpu):
    side = gpu.new_stream()
    for _ in range(2):
        block = memory.alloc(gpu.place, 8, stream=side)
        (segment,) = (
            each
            for each in torch.cuda.memory_snapshot()
            if 0 <= block.ptr - each["address"] < each["total_size"]
        )
        assert segment["stream"] == side.native.cuda_stream


def test_nothing_touches_an_external_stream_once_it_is_destroyed(ctx):
    stream, staged = external_stream(), filled("pinned", b"abc")
    outliving = memory.alloc(ctx.place, 3)
    with torch.cuda.stream(stream):
        block = memory.alloc(ctx.place, 30 * MiB)
    memory.copy(block, staged, stream=stream)
    memory.copy(outliving, block, 3, stream=stream)
    block.free()
    stream.synchronize()
    assert call("cudaStreamDestroy", stream.cuda_stream) == 0
    assert read(outliving) == b"abc"
    del staged, outliving
    memory.alloc(ctx.place, 30 * MiB)
    memory.release()
    assert allocated(ctx.place) == reserved(ctx.place) == reserved("pinned") == 0


PLUGGABLE = r"""
extern "C" {
int cudaMalloc(void**, unsigned long);
static void* spare;
static unsigned long spare_size;
void* take(unsigned long size, int, void*) {
  void* data = nullptr;
  if (spare && spare_size == size) return data = spare, spare = nullptr, data;
  return size && cudaMalloc(&data, size), data;
}
void give(void* data, unsigned long size, int, void*) { spare = data, spare_size = size; }
}
"""


def test_record_stream_holds_under_a_pluggable_allocator(tmp_path):
    (tmp_path / "a.cpp").write_text(PLUGGABLE)
    code = f"""
        import ctypes, subprocess
        from cuda_tools import memset, paused
        ctypes.CDLL(torch._C.__file__, os.RTLD_GLOBAL)
        os.chdir({str(tmp_path)!r})
        subprocess.run("c++ -shared -fPIC a.cpp -o a.so".split(), check=True)
        plugged = torch.cuda.memory.CUDAPluggableAllocator("./a.so", "take", "give")
        torch.cuda.memory.change_current_allocator(plugged)
        memory.init()
        ctx = device_contexts.get()
        side, target = ctx.new_stream(), memory.alloc("pinned", 100)
        for make in (ctx.empty, lambda n: torch.empty(n, dtype=torch.uint8, device="cuda")):
            memory.copy(source := make(100), pattern(100))
            with paused(side):
                memory.copy(target, source, stream=side)
                del source
                memset(make(100).data_ptr(), 0, 100, ctx.stream)
            side.synchronize()
            assert read(target) == pattern(100)
        with pytest.raises(memory.UnsupportedError, match="pluggable"):
            memory.install(devices=True)
    """
    assert gpu_child(code) == ""


@two_devices
def test_a_place_with_no_index_follows_torchs_switches(ctx, both_devices):
    for index in (0, 1, 0, 1):
        with torch.cuda.device(index):
            block = memory.alloc("cuda", 100 + index)
            assert block.place.index == block.tensor(None).device.index == index
            assert allocated("cuda") == 100 + index
            assert device_contexts.get().place is device_contexts.info().place is block.place
            with pytest.raises(memory.PlaceError):
                memory.alloc("cuda", 1, stream=device_contexts.get(f"cuda:{1 - index}").stream)
        del block


@two_devices
@pytest.mark.parametrize("chooses", ["device_contexts.set_current('cuda:1')", "pass"])
def test_a_rank_on_the_second_device_makes_no_context_on_the_first(strategy, chooses):
    code = f"""
        memory.init(strategy={{"cuda": {strategy!r}}}, limit={{"cuda": "90%"}})
        memory.install(torch=False, numpy=False, devices=True)
        {chooses}

        def work():
            ctx = device_contexts.get("cuda:1")
            staged, side = filled("pinned", b"abc").tensor(None), ctx.new_stream()
            cache = ctx.buffer(3, max_nbytes=GiB)
            for target in (ctx.empty(3), ctx.empty(3), cache):
                memory.copy(target, staged, stream=side).synchronize()
                memory.copy(target, staged, stream=ctx.stream)
                assert read(target) == b"abc"
            cache.sleep(), cache.wake(), ctx.current_stream(), ctx.synchronize()
            del staged, target, cache
            memory.stats("cuda:1"), memory.usage("cuda:1"), memory.release()

        work()
        assert together(work) == [None]  # a new thread starts on device 0
        print(*map(torch._C._cuda_hasPrimaryContext, (0, 1)))
    """
    assert gpu_child(code) == "False True"


def test_counting_devices_leaves_a_forked_child_able_to_use_them():
    code = """
        memory.init(limit={"cuda": "1GiB"})
        memory.install(devices=True)
        device_contexts.places(), device_contexts.current_place(), memory.stats("cuda")
        allocated("cuda"), allocated("cuda"), memory.release()
        if os.fork():
            os.wait()
        else:
            x = torch.empty(5, device="cuda")
            print(read(filled("cuda", b"abc")), allocated("cuda"), flush=True)
            os._exit(0)
    """
    assert gpu_child(code, PYTHONWARNINGS="ignore") == "b'abc' 20"


@pytest.mark.parametrize("place", ["cuda", "pinned"])
@pytest.mark.parametrize("step", ["resize", "to"])
def test_a_buffer_keeps_what_a_queued_copy_is_still_writing(ctx, place, step):
    buffer, side = memory.Buffer(place, 3), ctx.new_stream()
    memory.copy(buffer, b"old")
    source = filled(ctx.place, b"new")
    delay(side)
    memory.copy(buffer, source, stream=side)
    result = buffer.to("cpu") if step == "to" else buffer.resize(5 * MiB) or buffer
    assert read(result)[:3] == b"new"


def test_a_torch_stream_can_wait_for_our_event(gpu):
    side, target = gpu.new_stream(), gpu.empty(3)
    source = filled("pinned", b"abc")
    delay(side)
    torch.cuda.current_stream().wait_event(memory.copy(target, source, stream=side))
    assert target.cpu().numpy().tobytes() == b"abc"


def test_a_streams_pointer_is_the_drivers():
    memory.init()
    ctx = device_contexts.get(0)
    side = ctx.new_stream()
    assert (ctx.stream.ptr, side.__cuda_stream__()) == (0, (0, side.native.cuda_stream))
    assert torch.cuda.ExternalStream(side.ptr).cuda_stream == side.native.cuda_stream != 0


@pytest.mark.parametrize("place", ["cuda", "pinned"])
def test_a_queued_copy_waits_for_a_third_stream(ctx, place):
    third, side, result = ctx.new_stream(), ctx.new_stream(), memory.alloc("cuda", 100)
    for value in (7, 8):  # the second time natively
        block = memory.alloc(place, 100, stream=third)
        source = filled("cuda", bytes([value] * 100))
        delay(third)
        memcpy(block.ptr, source.ptr, 100, third.ptr)
        memory.copy(result, block, stream=side)
        assert read(result) == bytes([value] * 100)  # which follows that copy


@pytest.mark.parametrize("make", [lambda ctx: ctx.empty(100), lambda ctx: ctx.buffer().alloc(100)])
def test_a_contexts_tensor_is_safe_on_the_current_stream_too(ctx, make):
    other, result = ctx.new_stream(), memory.alloc("pinned", 100)
    delay(ctx.stream)
    memset(ctx.empty(100).data_ptr(), 9, 100, ctx.stream)  # its last holder's work
    with other:
        tensor = make(ctx)
    memset(tensor.data_ptr(), 7, 100, other)
    with paused(other):
        memcpy(result.ptr, tensor.data_ptr(), 100, other.ptr)
        del tensor
        _overwriting = overwrite(ctx, 100)
    other.synchronize()
    assert bytes(result.view()) == bytes([7] * 100)


@pytest.mark.parametrize("offset", [0, 512])
def test_torchs_own_record_stream_works_on_an_export(ctx, offset):
    data, side, result = pattern(1024), ctx.new_stream(), memory.alloc("pinned", 512)
    tensor = filled(ctx.place, data).tensor(None, 512, offset)
    side.wait_stream(ctx.stream)
    with paused(side):
        memcpy(result.ptr, tensor.data_ptr(), 512, side.ptr)
        tensor[3:].record_stream(side.native)
        del tensor
        _overwriting = overwrite(ctx, 1024)
    side.synchronize()
    assert bytes(result.view()) == data[offset:][:512]


def test_a_part_of_a_block_waits_for_every_stream_beside_torch_distributed(gpu, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    gpu.buffer(2).tensor(None, offset=1)  # torch's streams are made now, and not under the pause
    data, side, result = pattern(1024), gpu.new_stream(), memory.alloc("pinned", 512)
    tensor = filled(gpu.place, data).tensor(None, offset=512)
    with paused(side):
        memcpy(result.ptr, tensor.data_ptr(), 512, side.ptr)
        del tensor
        _overwriting = overwrite(gpu, 1024)
    side.synchronize()
    assert bytes(result.view()) == data[512:]


@pytest.mark.parametrize("options", [{"copy": True}, {"dl_device": (1, 0)}])
def test_a_dlpack_copy_has_the_blocks_bytes(ctx, options):
    own, theirs, result = ctx.new_stream(), ctx.new_stream(), memory.alloc("pinned", 100)
    block = filled(ctx.place, bytes(100), stream=own)
    delay(own)
    memset(block.ptr, 7, 100, own)
    with ctx.new_stream():
        imported = torch.from_dlpack(block.__dlpack__(stream=theirs.ptr, **options))
    memcpy(result.ptr, imported.data_ptr(), 100, theirs.ptr)
    theirs.synchronize()
    assert (bytes(result.view()), imported.data_ptr() != block.ptr) == (bytes([7] * 100), True)


def test_a_block_is_not_reused_under_a_dlpack_consumer_on_a_stream_of_torchs(ctx):
    side, result = ctx.new_stream(), memory.alloc("pinned", 100)
    with side:
        imported = torch.from_dlpack(filled(ctx.place, pattern(100), stream=ctx.stream))
    with paused(side):
        memcpy(result.ptr, imported.data_ptr(), 100, side.ptr)
        del imported
        _overwriting = overwrite(ctx, 100)
    side.synchronize()
    assert bytes(result.view()) == pattern(100)


@two_devices
def test_a_ranks_helper_thread_makes_no_context_on_the_first_device():
    code = """
        from cuda_tools import delay
        memory.init()
        device_contexts.set_current("cuda:1")
        ctx = device_contexts.get()
        side, target = ctx.new_stream(), ctx.empty(3)
        delay(side)
        event = memory.copy(target, filled("pinned", b"abc").tensor(None), stream=side)
        calls = event.query, lambda: memory.alloc("pinned", 8 * MiB), event.synchronize
        for call in (*calls, side.synchronize, side.can_wait, memory.release):
            together(call)
        print(*map(torch._C._cuda_hasPrimaryContext, (0, 1)))
    """
    assert gpu_child(code) == "False True"


@simulated
def test_a_forked_worker_makes_no_call_of_its_parents_driver():
    code = """
        from cuda_tools import paused, simulator
        memory.init()
        ctx = device_contexts.get()
        side, target, staged = ctx.new_stream(), ctx.empty(3), filled("cpu", b"abc")
        memory.record_stream(staged, side)
        with paused(side):
            memory.copy(target, filled("pinned", b"abc"), stream=side)
            memory.record_stream(kept := memory.alloc("pinned", 3), side)
            if not os.fork():
                del staged, kept
                blocks = [memory.alloc(place, 5 * MiB) for place in ("cpu", "shared")]
                memory.copy(*blocks), memory.release("cpu"), memory.headroom("cpu")
                print(simulator.simulated_calls_after_fork(), allocated("cpu") // MiB, flush=True)
                os._exit(0)
            os.wait()
    """
    assert gpu_child(code, PYTHONWARNINGS="ignore") == "0 5"


@simulated
def test_finding_the_current_place_under_mig_starts_no_driver():
    code = """
        import ctypes
        memory.init()
        place, count = device_contexts.current_place(), len(device_contexts.places())
        print(place, count, ctypes.CDLL(None).simulated_started())
    """
    assert gpu_child(code, CUDA_VISIBLE_DEVICES="MIG-0e1f") == "cuda:0 4 0"
