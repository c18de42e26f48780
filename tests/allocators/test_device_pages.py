"""A device's pool on virtual memory."""

import gc
import random

import pytest
from helpers import GiB, MiB, allocated, filled, pattern, read, reserved, verify_pools

import device_contexts
import memory
from memory.testing import inject_failure


@pytest.fixture
def ctx():
    memory.init(sim_devices=[{"capacity": "64MiB"}])
    return device_contexts.get()


@pytest.mark.parametrize("size", [64 << 10, 4 * MiB])
def test_gaps_between_live_blocks_serve_a_larger_request(ctx, size):
    memory.alloc(ctx.place, 64 * MiB)
    blocks = [memory.alloc(ctx.place, size) for _ in range(64 * MiB // size)]
    del blocks[::2]
    memory.copy(blocks[0], b"kept")
    assert memory.headroom(ctx.place) == memory.alloc(ctx.place, 32 * MiB).nbytes
    assert read(blocks[0])[:4] == b"kept"
    verify_pools()


def test_reserved_follows_the_peak_as_sizes_rise_and_fall():
    memory.init(sim_devices=[{"capacity": "16GiB"}])
    rng, held = random.Random(0), [None] * 4
    for _ in range(200):
        held[at := rng.randrange(4)] = None
        held[at] = memory.alloc("sim", rng.randrange(100 * MiB, 2 * GiB))
    assert memory.stat_peak("reserved", "sim") <= 1.05 * memory.stat_peak("allocated", "sim")


@pytest.mark.parametrize("way", ["release", "limit", "growth", "shutdown", "new table"])
def test_pages_stay_under_the_work_that_is_queued_on_a_freed_block(ctx, way):
    side, backend = ctx.new_stream(), memory.get_backend(ctx.place)
    block, out = filled(ctx.place, data := pattern(24 * MiB), stream=side), bytearray(24 * MiB)
    span = block.span()
    source = memory.Span(span.place, None, 0, span.address, span.nbytes)
    _wall = memory.alloc(ctx.place, 2 * MiB, stream=side)
    side.pause()
    target = memory.Allocation.wrap(out).span()
    backend.copy(target, source, side)  # as a kernel would, with a bare address
    del block, span
    if way == "release":
        memory.release()
    elif way == "limit":
        memory.set_limit(ctx.place, 4 * MiB)
    elif way == "growth":
        memory.alloc(ctx.place, 30 * MiB, stream=side)
    elif way == "shutdown":
        memory.shutdown()
    else:
        memory.MemoryUtils().init(memory.MemoryMethods())
        gc.collect()
    assert backend.usage(0).free <= 38 * MiB
    side.resume()
    side.synchronize()
    assert out == data
    if way in ("release", "limit", "shutdown"):
        assert backend.usage(0).free >= 58 * MiB


def test_a_block_that_outlives_its_table_gives_its_pages_back_behind_its_stream(ctx):
    side, backend = ctx.new_stream(), memory.get_backend(ctx.place)
    block = memory.alloc(ctx.place, 8 * MiB, stream=side)
    memory.shutdown()
    side.pause()
    side.launch(int)
    del block
    assert backend.usage(0).free == 56 * MiB
    side.resume()
    side.synchronize()
    assert backend.usage(0).free == 64 * MiB


def test_streams_that_take_turns_hold_the_pages_of_one(ctx):
    streams = [ctx.new_stream() for _ in range(3)]
    for turn in range(9):
        memory.alloc(ctx.place, 20 * MiB, stream=streams[turn % 3])
    assert memory.stat_peak("reserved", ctx.place) <= 30 * MiB


def test_a_drivers_error_reaches_the_caller_and_a_failed_free_is_tried_again(ctx):
    with (
        inject_failure("allocate", error=ValueError("odd")),
        pytest.raises(ValueError, match="odd"),
    ):
        memory.alloc(ctx.place, MiB)
    assert allocated(ctx.place) == reserved(ctx.place) == 0
    memory.alloc(ctx.place, 4 * MiB)
    with inject_failure("free", times=99), pytest.warns(RuntimeWarning, match="failed to free"):
        assert memory.release(ctx.place) == 0
    assert (memory.release(ctx.place), memory.usage(ctx.place).free) == (4 * MiB, 64 * MiB)
