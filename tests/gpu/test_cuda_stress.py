"""Mixed operations on several threads and streams. The simulated driver reports any race."""

import os
import random

import torch
from cuda_tools import nvidia
from helpers import GiB, MiB, allocated, pattern, read, reserved, together

import memory

pytestmark = nvidia
OPERATIONS = int(os.environ.get("GPU_STRESS_OPERATIONS", "1500"))  # on each thread


class Worker:
    """Passes its data from holder to holder, and drops each source as soon as a copy is queued."""

    def __init__(self, ctx, seed):
        self.ctx, self.rng = ctx, random.Random(seed)
        self.streams = [ctx.stream, ctx.new_stream(), ctx.new_stream(-1)]
        self.live = []  # (holder, its bytes, the event after which it has them)

    def holder(self, nbytes):
        way = self.rng.randrange(20)
        if way < 5:
            block = memory.alloc("pinned", nbytes)
            return block.tensor(None) if way == 0 else block
        if way < 8:
            return torch.empty(nbytes, dtype=torch.uint8, device="cuda")
        if way == 8:
            return memory.Buffer("cuda", nbytes, max_nbytes=GiB)
        if way == 9:
            arena = memory.Buffer("cuda", nbytes, sparse=True)
            arena.commit(0, nbytes + -nbytes % arena.page_size)
            return arena
        block = memory.alloc("cuda", nbytes)
        return block.tensor(None) if way < 12 else block

    def move(self, source, data, ready):
        with self.rng.choice(self.streams) as current:
            target, stream = self.holder(len(data)), self.rng.choice([current, *self.streams])
            if ready is not None:
                current.wait_event(ready)
            self.live.append((target, data, memory.copy(target, source, stream=stream)))

    def check(self, holder, data, ready):
        ready.synchronize()
        if getattr(holder, "max_nbytes", None):
            holder.reserve(min(3 * MiB, holder.max_nbytes))
            holder.sleep(to="pinned", stream=self.rng.choice([None, *self.streams]))
            holder.wake(stream=self.rng.choice([None, *self.streams]))
        assert read(holder) == data

    def run(self):
        for _ in range(OPERATIONS):
            choice = self.rng.random()
            if len(self.live) < 20:
                data = pattern(int(2 ** self.rng.uniform(0, 21 if choice < 0.1 else 14)), choice)
                self.move(bytearray(data), data, None)
            elif choice < 0.005:
                memory.release(self.rng.choice(["cuda", "pinned"]))
            else:
                entry = self.live.pop(self.rng.randrange(len(self.live)))
                if choice < 0.85:
                    self.move(*entry)
                elif choice < 0.95:
                    self.check(*entry)
                del entry
        while self.live:
            self.check(*self.live.pop())


def test_stress(ctx):
    memory.install(torch=False, numpy=False, devices=True)
    before = allocated(ctx.place)
    assert together(*(Worker(ctx, seed).run for seed in range(4))) == [None] * 4
    ctx.synchronize()
    memory.release()
    assert (allocated(ctx.place), reserved(ctx.place), allocated("pinned")) == (before, before, 0)
