"""The pool on virtual memory, true headroom, and the model of torch's allocator."""

import contextlib
import random

import pytest
import torch
from cuda_tools import kernels, memset, nvidia, paused, simulated, simulator, two_devices
from helpers import GiB, MiB, filled, pattern, read, reserved

import device_contexts
import memory
from memory._native.torch_policy import TorchPolicy

pytestmark = nvidia


def empty(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


@pytest.fixture
def pool():
    memory.init(strategy={"cuda": "pool"})
    ctx = device_contexts.get("cuda")
    if isinstance(memory.alloc(ctx.place, 1).span().handle, torch.Tensor):
        pytest.skip("the devices are no peers, so the pool has whole segments")
    memory.release(ctx.place)
    return ctx


def test_gaps_between_live_blocks_serve_a_larger_request(pool):
    size = memory.headroom(pool.place) // (20 * MiB) * 2 * MiB
    memory.alloc(pool.place, 9 * size)
    blocks = [memory.alloc(pool.place, size) for _ in range(9)]
    memory.copy(blocks[1], b"kept")
    del blocks[::2]
    memory.alloc(pool.place, 5 * size)
    assert read(blocks[0].view(0, 4)) == b"kept"


def test_its_pages_stay_under_the_work_on_a_freed_block(pool):
    side = pool.new_stream()
    block = memory.alloc(pool.place, 20 * MiB, stream=side)
    with paused(side):
        memset(block.ptr, 7, 20 * MiB, side)
        block.free()
        memory.set_limit(pool.place, MiB)
        assert reserved(pool.place) == 20 * MiB
    side.synchronize()
    assert reserved(pool.place) <= 2 * MiB


@two_devices
@pytest.mark.parametrize("are_peers", [True, pytest.param(False, marks=simulated)])
def test_torch_copies_the_pools_tensors_to_another_device(both_devices, are_peers):
    if simulator:
        simulator.simulated_set_peers(are_peers)
    try:
        memory.init(strategy={"cuda": "pool"})
        tensor = filled("cuda:0", data := pattern(1000)).tensor(None)
        assert read(tensor.to("cuda:1")) == data
    finally:
        if simulator:
            simulator.simulated_set_peers(True)


@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_request_of_headroom_succeeds_beside_a_graph_and_a_fragmented_cache(ctx, seed, limited):
    rng, graph, x = random.Random(seed), torch.cuda.CUDAGraph(), empty(8)
    unit = memory.usage(ctx.place).free // 64
    with torch.cuda.graph(graph):
        empty(10 * unit)[:8].copy_(x)
    if limited:
        memory.install(torch=False, numpy=False, devices=True)
        memory.set_limit(ctx.place, torch.cuda.memory_reserved() + 40 * unit)
    empty(16 * unit)
    makers = empty, ctx.empty, lambda nbytes: ctx.buffer(nbytes, max_nbytes=GiB + nbytes)
    held = []
    for _ in range(40):
        with contextlib.suppress(torch.OutOfMemoryError):
            held.append(rng.choice(makers)(rng.choice((4096, 3 * MiB, unit))))
    del held[::2]
    room = memory.headroom(ctx.place)
    assert room > 8 * unit
    # A real driver takes some of what it says is free for its own tables.
    room -= 0 if simulator else 64 * MiB
    ctx.buffer(room, max_nbytes=room)
    memory.alloc(ctx.place, room)


def test_the_model_for_replay_reserves_what_torch_does(gpu):
    torch.cuda.empty_cache()
    before, rng, stream = torch.cuda.memory_reserved(), random.Random(0), torch.cuda.Stream()
    model, held = TorchPolicy(1 << 62), []
    with torch.cuda.stream(stream):  # which has no segment yet
        for _ in range(2000):
            nbytes = int(2 ** rng.uniform(6, 25))
            held.append((empty(nbytes), model.allocate(nbytes, 0)))
            if len(held) > 60:
                model.free(held.pop(rng.randrange(60))[1])
    # Among equal free blocks torch goes by address, which a real driver chooses as it likes.
    slack = 0 if simulator else model.reserved // 10
    assert abs(torch.cuda.memory_reserved() - before - model.reserved) <= slack


@kernels
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_gives_the_same_tokens_with_a_buffer_cache(gpu, beams):
    transformers = pytest.importorskip("transformers", minversion="5")
    from memory.ext.transformers import BufferCache

    torch.manual_seed(0)
    config = transformers.MistralConfig(
        vocab_size=50,
        hidden_size=256,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        sliding_window=20,
        initializer_range=0.3,
    )
    model = transformers.MistralForCausalLM(config).cuda().eval()
    ids, options = (
        torch.arange(3, 13, device="cuda")[None],
        {"max_new_tokens": 50, "num_beams": beams},
    )
    ours = model.generate(ids, past_key_values=BufferCache(config), **options)
    assert torch.equal(ours, model.generate(ids, **options))
