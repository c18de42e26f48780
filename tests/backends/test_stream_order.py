"""The waits that a copy makes, and the memory that it keeps, with no help from its caller."""

import threading
import time

import numpy as np
import pytest
import torch
from helpers import MiB, allocated, filled, read

import device_contexts
import memory

ONES = b"\1" * 4096
FOREIGN = {
    "tensor": lambda: torch.zeros(4096, dtype=torch.uint8),
    "array": lambda: np.zeros(4096, np.uint8),
    "bytearray": lambda: bytearray(4096),
}
MOVES = {
    "resize_": lambda x: x.resize_(MiB),
    "share_memory_": lambda x: x.share_memory_(),
    "emptied": lambda x: x.untyped_storage().resize_(0),
    "set_": lambda x: x.set_(),
}


@pytest.fixture
def ctx(sim):
    return device_contexts.get(sim)


def busy(ctx):
    stream = ctx.new_stream()
    stream.launch(time.sleep, 0.1)
    return stream


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("kind", FOREIGN)
def test_copies_keep_their_order_on_memory_that_is_not_ours(ctx, kind, queued):
    host, first, second = FOREIGN[kind](), filled(ctx.place, ONES), memory.alloc(ctx.place, 4096)
    later = ctx.new_stream() if queued else None
    memory.copy(host, first, stream=busy(ctx))
    memory.copy(second, host, stream=later)
    assert read(second) == ONES
    memory.copy(first, bytes(4096))
    memory.copy(first, host, stream=busy(ctx))
    memory.copy(host, bytes(16), dst_offset=100, stream=later)
    assert read(first) == ONES


def test_a_copy_on_other_bytes_of_an_array_is_not_waited_for(ctx):
    host, side = np.zeros(3 * 4096, np.uint8), ctx.new_stream()
    side.pause()
    memory.copy(host[:4096], filled(ctx.place, ONES), stream=side)
    memory.copy(host[8192:], filled(ctx.place, ONES), stream=side)
    memory.copy(host[4096:8192], filled(ctx.place, ONES), stream=ctx.new_stream()).synchronize()
    assert host.sum() == 4096
    side.resume()


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_a_queued_copy_keeps_memory_that_its_tensor_leaves(ctx, move, written):
    with memory.install():
        before, side = allocated(), ctx.new_stream()
        host, block = torch.ones(4096, dtype=torch.uint8), filled(ctx.place, ONES)
        side.pause()
        memory.copy(*((host, block) if written else (block, host)), stream=side)
        MOVES[move](host)
        others = [torch.full((4096,), 9, dtype=torch.uint8) for _ in range(20)]
        side.resume()
        side.synchronize()
        assert read(block) == ONES and all((each == 9).all() for each in others)
        del host, others
        assert allocated() == before


@pytest.mark.parametrize("make", ["empty", "buffer"])
def test_a_copy_follows_the_stream_that_took_a_workspace(ctx, make):
    buffer = ctx.buffer()
    ctx.empty(1)  # which may wait for a compiler
    with busy(ctx) as side:
        x = (ctx.empty if make == "empty" else buffer.alloc)(4096).zero_()
        side.launch(x.fill_, 1)
    memory.copy(data := bytearray(4096), x)
    assert data == ONES


@pytest.mark.parametrize(
    "export", [lambda b: b.alloc(4096), lambda b: b.tensor(torch.uint8), torch.from_dlpack]
)
def test_a_new_export_on_a_device_follows_our_queued_copies(ctx, export):
    buffer = ctx.buffer(4096)
    memory.copy(buffer, b"\x09" * 4096, stream=busy(ctx))
    ctx.stream.launch(export(buffer).fill_, 1)
    ctx.synchronize()
    assert read(buffer) == ONES


@pytest.mark.parametrize("place", ["sim:0", "pinned"])
@pytest.mark.parametrize("grows", [False, True])
def test_a_paused_stream_is_waited_for_while_a_thread_could_resume_it(ctx, place, grows):
    buffer, side = memory.Buffer(place, 4096), ctx.new_stream()
    memory.copy(buffer, bytes(4096))
    side.pause()
    memory.copy(buffer, ONES, stream=side)
    (timer := threading.Timer(0.1, side.resume)).start()
    if grows:
        buffer.reserve(MiB)
    assert read(buffer) == ONES
    timer.join()


def test_a_buffer_does_not_move_from_under_a_copy_that_stays_paused(ctx):
    buffer, side = ctx.buffer(4096), ctx.new_stream()
    side.pause()
    memory.copy(buffer, ONES, stream=side)
    with pytest.raises(memory.StateError, match="paused"):
        buffer.reserve(MiB)
    side.resume()
    assert read(buffer) == ONES
