"""Buffers with `max_nbytes` on CUDA's virtual memory."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from cuda_tools import (
    call,
    delay,
    external_stream,
    memset,
    nvidia,
    paused,
    planned_error,
    simulated,
    simulator,
    two_devices,
)
from helpers import GiB, MiB, allocated, filled, pattern, read, reserved, together

import memory

pytestmark = nvidia


def test_it_grows_in_place_and_takes_only_its_capacity(ctx):
    cache = ctx.buffer(max_nbytes=1000 * GiB)
    assert reserved(ctx.place) == 0
    memory.copy(first := cache.alloc(1000), pattern(1000))
    for size in (MiB, 3 * MiB, 9 * MiB + 1):
        assert cache.alloc(size).data_ptr() == first.data_ptr() == cache.ptr
    assert (allocated(ctx.place), reserved(ctx.place)) == (9 * MiB + 1, 10 * MiB)
    memory.copy(cache, cache, 9 * MiB, dst_offset=1)  # across the mappings, and overlapping
    assert read(first) == pattern(1000)[:1] + pattern(1000)[:-1]
    assert read(pickle.loads(pickle.dumps(cache))) == read(cache)
    del cache
    assert read(first)[1:] == pattern(1000)[:-1]
    del first
    memory.release(ctx.place)
    assert allocated(ctx.place) == reserved(ctx.place) == 0


@pytest.mark.parametrize("keep", [True, False])
def test_a_graph_replays_after_growth_and_after_waking(gpu, keep):
    cache, graph = gpu.buffer(max_nbytes=GiB), torch.cuda.CUDAGraph()
    head, source, result = cache.alloc(8), filled(gpu.place, b"abcd").tensor(None), gpu.empty(8)
    with torch.cuda.graph(graph):
        head[:4].copy_(source)
        result.copy_(head)
    cache.resize(50 * MiB)
    memory.copy(cache, b"....tail")
    graph.replay()
    assert read(result) == b"abcdtail"
    graph.replay()
    free = memory.usage(gpu.place).free
    cache.sleep(keep)
    assert memory.usage(gpu.place).free >= free + 48 * MiB
    assert (allocated(gpu.place), allocated("cpu")) == (12, 50 * MiB * keep)
    cache.wake()
    memory.copy(source, b"dcba")
    graph.replay()
    assert read(result)[: 8 if keep else 4] == b"dcbatail"[: 8 if keep else 4]


def test_sleep_waits_for_work_on_a_stream_that_was_never_recorded(gpu):
    cache, side = gpu.buffer(100, max_nbytes=GiB), gpu.new_stream()
    delay(side)
    memset(cache.ptr, 7, 100, side)
    cache.sleep()
    cache.wake()
    assert read(cache) == bytes([7] * 100)


def test_a_free_does_not_block_and_unmaps_once_every_stream_has_passed(gpu):
    gpu.buffer(1, max_nbytes=1)  # torch's streams are made now, and not under the pause
    cache, side = gpu.buffer(100, max_nbytes=GiB), gpu.new_stream()
    with paused(side):
        memset(cache.ptr, 7, 100, side)
        cache.free()
        assert (allocated(gpu.place), reserved(gpu.place)) == (0, 2 * MiB)
    memory.release(gpu.place)
    assert reserved(gpu.place) == 0


def test_growth_takes_torchs_cache_and_a_refusal_loses_nothing(gpu):
    free = memory.usage(gpu.place).free
    torch.empty(free * 3 // 4, dtype=torch.uint8, device="cuda")
    cache = gpu.buffer(3, max_nbytes=1000 * GiB)
    memory.copy(cache, b"abc")
    cache.reserve(free // 2)
    with pytest.raises(memory.OutOfMemoryError, match="Cause: the device"):
        cache.reserve(2 * free)
    assert (cache.capacity, read(cache)) == (free // 2, b"abc")
    with pytest.raises(memory.OutOfMemoryError, match="address space"):
        gpu.buffer(max_nbytes=2**62)


@simulated
@pytest.mark.parametrize("name", ["cuMemCreate", "cuMemMap", "cuMemSetAccess"])
def test_a_failed_wake_leaves_it_asleep_with_its_contents(gpu, name):
    cache = gpu.buffer(3, max_nbytes=GiB)
    memory.copy(cache, b"abc")
    cache.sleep()
    memory.release()
    used = simulator.simulated_used(0)
    for code, error in ((2, memory.OutOfMemoryError), (999, memory.BackendError)):
        with planned_error(name, code, times=100), pytest.raises(error):
            cache.wake()
        assert (cache.asleep, simulator.simulated_used(0)) == (True, used)
    assert together(cache.wake) == [None]  # on a thread that has no context yet
    assert read(cache) == b"abc"


@simulated
def test_a_driver_without_virtual_memory_says_so(gpu):
    with planned_error("cuMemAddressReserve", 801), pytest.raises(memory.UnsupportedError):
        gpu.buffer(max_nbytes=GiB)


def test_its_tensors_cannot_cross_to_another_process(gpu):
    with pytest.raises(memory.UnsupportedError, match="send its clone"):
        ForkingPickler.dumps(gpu.buffer(max_nbytes=GiB).alloc(8))


def test_it_shares_a_limit_with_tracked_tensors(gpu):
    memory.install(torch=False, numpy=False, devices=True)
    room = torch.cuda.memory_reserved() + 100 * MiB
    memory.set_limit(gpu.place, room)
    torch.empty(80 * MiB, dtype=torch.uint8, device="cuda")  # which stays in torch's cache
    cache = gpu.buffer(60 * MiB, max_nbytes=GiB)
    with pytest.raises(torch.OutOfMemoryError, match="Cause: the limit"):
        torch.empty(80 * MiB, dtype=torch.uint8, device="cuda")
    cache.sleep(keep=False)
    assert torch.empty(80 * MiB, dtype=torch.uint8, device="cuda").is_cuda


def test_it_does_not_grow_into_the_gaps_that_tracked_tensors_can_still_fill(gpu):
    memory.install(torch=False, numpy=False, devices=True)
    memory.set_limit(gpu.place, torch.cuda.memory_reserved() + 100 * MiB)
    _held = [torch.empty(MiB, dtype=torch.uint8, device="cuda") for _ in range(90)][::2]
    with pytest.raises(memory.OutOfMemoryError, match="Cause: the limit"):
        gpu.buffer(50 * MiB, max_nbytes=GiB)


@two_devices
def test_it_is_copied_to_and_from_another_device(gpu, both_devices):
    cache = gpu.buffer(3, max_nbytes=GiB)
    memory.copy(cache.alloc(3), filled("cuda:1", b"abc"))
    assert read(cache.to("cuda:1")) == b"abc"


@pytest.mark.parametrize("destroyed", [False, True])
@pytest.mark.parametrize("through", ["dlpack", "interface"])
def test_it_is_not_unmapped_under_another_librarys_stream(gpu, through, destroyed):
    gpu.buffer(1, max_nbytes=1)  # torch's streams are made now, and not under the pause
    cache, theirs = gpu.buffer(100, max_nbytes=GiB), external_stream()
    if through == "dlpack":
        cache.__dlpack__(stream=theirs.cuda_stream)
    else:
        assert cache.view().__cuda_array_interface__
    with paused(theirs):
        memset(cache.ptr, 7, 100, theirs)
        if destroyed:
            assert call("cudaStreamDestroy", theirs.cuda_stream) == 0
        cache.free()
        memory.alloc("pinned", 1)  # any call that polls
        assert reserved(gpu.place) == 2 * MiB
    gpu.buffer(max_nbytes=1) if destroyed else memory.release(gpu.place)
    assert reserved(gpu.place) == 0


def test_its_tensors_raise_while_it_sleeps(gpu):
    cache = gpu.buffer(max_nbytes=GiB)
    memory.copy(tensor := cache.alloc(3), b"abc")
    view = tensor[1:]
    cache.sleep()
    for use in (tensor.cpu, view.clone, lambda: view.copy_(torch.zeros(2)), lambda: read(view)):
        with pytest.raises(RuntimeError, match="asleep"):
            use()
    cache.wake()
    assert view.cpu().numpy().tobytes() == b"bc"


def test_a_sparse_buffer_takes_and_gives_back_the_pages_that_it_is_told(gpu):
    arena, free = gpu.buffer(4 * GiB, sparse=True), memory.usage(gpu.place).free
    page, pages = arena.page_size, arena.tensor(None)
    arena.commit(GiB, 40 * page)
    memory.copy(pages[GiB + 39 * page :][:3], b"abc")
    arena.decommit(GiB + page, 38 * page)  # out of the middle of one commit
    assert allocated(gpu.place) == reserved(gpu.place) == 2 * page
    assert memory.usage(gpu.place).free >= free - 10 * page
    arena.sleep(to="pinned")
    assert allocated("pinned") == 2 * page
    arena.wake()
    assert read(pages[GiB + 39 * page :][:3]) == b"abc"


def test_decommit_does_not_block_and_unmaps_once_every_stream_has_passed(gpu):
    arena, side = gpu.buffer(GiB, sparse=True), gpu.new_stream()
    page = arena.page_size
    arena.commit(0, 3 * page)
    arena.decommit(0, page)  # torch's streams are made now, and not under the pause
    with paused(side):
        memset(arena.ptr + page, 7, 2 * page, side)
        arena.decommit(0, GiB)
        arena.commit(page, page)
        assert (allocated(gpu.place), reserved(gpu.place)) == (page, 2 * page)
    side.synchronize()
    assert (reserved(gpu.place), read(arena.view(page, 2))) == (page, b"\7\7")


def test_it_shrinks_to_its_tokens_and_its_capsules(gpu):
    cache = gpu.buffer(50 * MiB, max_nbytes=GiB)
    imported = torch.from_dlpack(cache.view(0, 5 * MiB))
    cache.resize(1)
    cache.shrink_to_fit()
    assert reserved(gpu.place) == 6 * MiB
    del imported
    cache.shrink_to_fit()
    assert reserved(gpu.place) == cache.page_size


def test_a_model_sleeps_on_a_stream_behind_work_that_was_never_recorded(gpu):
    layer, side, parking = torch.nn.Linear(2, 2, bias=False), gpu.new_stream(), gpu.new_stream()
    buffer = memory.move(layer, gpu.place, tag="engine")
    assert (layer.weight.is_cuda, layer.weight.data_ptr()) == (True, buffer.ptr)
    buffer.sleep(to="pinned"), buffer.wake()  # torch's streams and the pinned pool are made now
    with paused(side):
        memset(buffer.ptr, 0, 16, side)
        parked = memory.sleep("engine", to="pinned", stream=parking)
        assert (parked.query(), allocated(gpu.place)) == (False, 0)
    gpu.synchronize()
    assert reserved(gpu.place) == 0
    memory.wake("engine", stream=parking).synchronize()
    assert layer.weight.detach().cpu().tolist() == [[0, 0], [0, 0]]


def test_small_buffers_count_as_their_pages(gpu):
    held = []
    with memory.tag("tenant", limit=16 * MiB), pytest.raises(memory.OutOfMemoryError):
        while True:
            held.append(gpu.buffer(4096, max_nbytes=8 * MiB))
    assert len(held) * held[0].page_size == reserved(gpu.place) == 16 * MiB


def test_a_budget_leaves_torchs_cache_alone(gpu):
    memory.tag("tenant", limit={"cuda": 4 * MiB})
    _held = gpu.buffer(3 * MiB, tag="tenant", max_nbytes=GiB)
    torch.empty(100 * MiB, dtype=torch.uint8, device="cuda")
    before = torch.cuda.memory_reserved()
    with pytest.raises(memory.OutOfMemoryError):
        memory.alloc(gpu.place, MiB, tag="tenant")
    assert torch.cuda.memory_reserved() == before


@simulated
@pytest.mark.parametrize("allowed", [False, True])
def test_its_pages_can_be_registered_for_rdma_where_the_device_allows(gpu, allowed):
    simulator.simulated_set_rdma(allowed)
    try:
        cache = gpu.buffer(1, max_nbytes=1)
        assert call("simulated_is_for_rdma", cache.ptr) == allowed
    finally:
        simulator.simulated_set_rdma(True)
