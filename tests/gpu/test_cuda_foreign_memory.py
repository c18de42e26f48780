"""Queued copies on torch's own tensors keep their order, and their memory."""

import pytest
import torch
from cuda_tools import delay, memset, nvidia, paused
from helpers import filled, read

import memory

pytestmark = nvidia
ONES = b"\1" * 4096
TENSORS = {
    "pinned": lambda: torch.empty(4096, dtype=torch.uint8, pin_memory=True).zero_(),
    "device": lambda: torch.zeros(4096, dtype=torch.uint8).cuda(),
}


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("kind", TENSORS)
def test_a_copy_follows_an_earlier_one_into_a_tensor_of_torchs(ctx, kind, queued):
    middle, first, last = TENSORS[kind](), filled(ctx.place, ONES), filled(ctx.place, bytes(4096))
    side, later = ctx.new_stream(), ctx.new_stream() if queued else None
    delay(side)
    memory.copy(middle, first, stream=side)
    memory.copy(last, middle, stream=later)
    assert read(last) == ONES


def test_a_pinned_tensor_that_is_emptied_keeps_its_memory_for_a_queued_copy(ctx):
    host, block, side = (
        TENSORS["pinned"]().fill_(1),
        memory.alloc(ctx.place, 4096),
        ctx.new_stream(),
    )
    spare = [TENSORS["pinned"]() for _ in range(4)]  # since pinning more may wait for the device
    del spare
    with paused(side):
        memory.copy(block, host, stream=side)
        assert host.is_pinned()
        host.untyped_storage().resize_(0)
        others = [TENSORS["pinned"]() for _ in range(4)]
    assert read(block) == ONES and len(others) == 4


def test_a_copy_follows_the_stream_that_took_a_workspace(ctx):
    with ctx.new_stream() as side:
        x = ctx.empty(4096)
        delay(side)
        memset(x.data_ptr(), 1, 4096, side)
    memory.copy(data := bytearray(4096), x)
    assert data == ONES
