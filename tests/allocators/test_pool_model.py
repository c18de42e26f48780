"""The pool against a simple model: a list of what is held."""

import itertools
import mmap

import pytest
from helpers import MiB, allocated, reserved, verify_pools
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from seeded import SEEDED

import memory

SIZES = st.integers(0, 9000) | st.integers(200_000, 300_000) | st.integers(MiB, 9 * MiB)


class Model(RuleBasedStateMachine):
    def __init__(self, place, options):
        super().__init__()
        memory.init(sim_devices=1, idle_seconds=None, **options)
        self.place, self.backend = place, memory.get_backend(place)
        self.streams = [self.backend.new_stream(0, 0) for _ in range(2)]
        self.held, self.marks = [], itertools.count()
        self.peak, self.limit, self.debug = 0, None, options.get("debug")

    def total(self):
        return sum(block.nbytes for block, _, _ in self.held)

    def is_refused(self, before, after, has_pages):
        """A limit counts whole pages, and refuses only what takes more."""
        more = after + -after % mmap.PAGESIZE * has_pages - before
        taken = sum(block.committed for block, _, _ in self.held)
        return more and self.limit is not None and taken + more > self.limit

    @rule(
        size=SIZES,
        stream=st.integers(0, 1),
        tag=st.sampled_from([None, "a"]),
        most=st.sampled_from([None, None, 1 << 30]),
    )
    def alloc(self, size, stream, tag, most):
        if self.is_refused(0, size, bool(most)):
            with pytest.raises(memory.OutOfMemoryError):
                memory.Buffer(self.place, size, max_nbytes=most)
            return
        options = {"stream": self.streams[stream], "tag": tag}
        block = memory.Buffer(self.place, size, max_nbytes=most, **options)
        mark = bytes([next(self.marks) % 256]) * min(size, 64)
        view = memoryview(block.view())
        view[: len(mark)] = view[size - len(mark) :] = mark
        self.held.append((block, mark, tag))
        self.peak = max(self.peak, self.total())

    @precondition(lambda self: self.held)
    @rule(position=st.integers(0, 1000))
    def free(self, position):
        self.held.pop(position % len(self.held))[0].free()

    @precondition(lambda self: self.held)
    @rule(position=st.integers(0, 1000), more=SIZES.filter(bool))
    def grow(self, position, more):
        block, mark, _ = self.held[position % len(self.held)]
        if self.is_refused(block.committed, block.nbytes + more, bool(block.max_nbytes)):
            with pytest.raises(memory.OutOfMemoryError):
                block.resize(block.nbytes + more)
            return
        block.resize(block.nbytes + more)
        assert bytes(block.view(block.nbytes - more - len(mark), len(mark))) == mark
        memory.copy(block, mark, dst_offset=block.nbytes - len(mark))
        self.peak = max(self.peak, self.total())

    @rule()
    def release(self):
        before = reserved(self.place)
        assert memory.release(self.place) == before - reserved(self.place)

    @rule(limit=st.none() | st.integers(0, 40 * MiB))
    def set_limit(self, limit):
        memory.set_limit(self.place, limit)
        self.limit = limit

    @invariant()
    def blocks_are_apart_aligned_and_intact(self):
        ranges = sorted((b.ptr, b.ptr + b.nbytes) for b, _, _ in self.held if b.nbytes)
        assert all(low[1] <= high[0] for low, high in itertools.pairwise(ranges))
        assert all(start % self.backend.alignment == 0 for start, _ in ranges)
        for block, mark, _ in self.held:
            view = memoryview(block.view())
            assert view[: len(mark)] == view[len(view) - len(mark) :] == mark

    @invariant()
    def counters_are_exact(self):
        stats, segments = memory.stats(self.place), memory.snapshot()["segments"]
        assert (stats.allocated, stats.allocated_peak) == (self.total(), self.peak)
        assert stats.reserved == sum(segment["total_size"] for segment in segments)
        assert stats.segments == len(segments)
        tagged = sum(block.nbytes for block, _, tag in self.held if tag)
        assert memory.tag_stats(self.place).get("a", [0])[0] == tagged

    @invariant()
    def the_pool_verifies(self):
        verify_pools()

    @invariant()
    def free_neighbours_are_merged(self):
        for segment in [] if self.debug else memory.snapshot()["segments"]:
            states = [block["state"] for block in segment["blocks"]]
            assert ("inactive", "inactive") not in itertools.pairwise(states)

    def teardown(self):
        try:
            self.held.clear()
            self.free_neighbours_are_merged()
            memory.release()
            assert allocated(self.place) == reserved(self.place) == 0
            if self.debug:
                memory.check()
        finally:
            memory.shutdown()


@pytest.mark.parametrize(
    ("place", "options"),
    [("cpu", {}), ("sim:0", {}), ("cpu", {"debug": True}), ("sim:0", {"strategy": "direct"})],
)
def test_pool_matches_model(place, options, monkeypatch):
    # The model makes no cycles, and each refusal would search all that hypothesis has kept.
    monkeypatch.setattr("gc.collect", lambda: 0)
    run_state_machine_as_test(lambda: Model(place, options), settings=SEEDED)
