"""Limits and budgets count what is really taken, and `headroom` is what a request gets."""

import contextlib
import mmap

import pytest
import torch
from helpers import GiB, MiB, allocated, unsanitized
from hypothesis import given
from hypothesis import strategies as st
from seeded import SEEDED

import memory

PAGE = mmap.PAGESIZE
STEPS = st.lists(
    st.tuples(st.sampled_from(["block", "block", "paged", "free"]), st.integers(1, 5 * MiB)),
    max_size=25,
)


@pytest.mark.parametrize(
    ("place", "strategy", "bound"),
    [
        *(("sim:0", "pool", bound) for bound in ("capacity", "limit", "budget")),
        ("sim:0", "direct", "capacity"),
        *((place, "pool", "limit") for place in ("cpu", "pinned", "shared")),
        ("cpu", "torch", "budget"),
    ],
)
@SEEDED
@given(steps=STEPS)
def test_a_request_of_headroom_succeeds(place, strategy, bound, steps):
    memory.shutdown()
    most, held = 24 * MiB + 100, []
    memory.init(
        sim_devices=[{"capacity": most if bound == "capacity" else GiB}],
        strategy={place: strategy},
        limit={place: most if bound == "limit" else None},
    )
    with memory.tag("tenant", limit={place: most} if bound == "budget" else None):
        for step, nbytes in steps:
            with contextlib.suppress(memory.OutOfMemoryError, memory.UnsupportedError):
                if step != "free":
                    most_nbytes = nbytes if step == "paged" else None
                    held.append(memory.Buffer(place, max_nbytes=most_nbytes))
                    held[-1].resize(nbytes, reclaim=False)
                elif held:
                    del held[nbytes % len(held)]
        taken, room = sum(each.committed for each in held), memory.headroom(place)
        assert taken <= most
        assert room >= most - taken - (8 * MiB if bound == "capacity" else PAGE)
        memory.alloc(place, room)
        if any(each.max_nbytes for each in held):
            memory.Buffer(place, room, max_nbytes=room)


@pytest.mark.parametrize("bound", ["limit", "budget"])
def test_small_buffers_count_as_their_pages(sim, bound):
    memory.set_limit(sim, 10 * PAGE if bound == "limit" else None)
    with memory.tag("tenant", limit=10 * PAGE if bound == "budget" else None):
        held = [memory.Buffer(sim, 1, max_nbytes=MiB) for _ in range(10)]
        assert (allocated(sim), memory.headroom(sim)) == (10, 0)
        for request in (lambda: memory.alloc(sim, 1), lambda: held[0].resize(PAGE + 1)):
            with pytest.raises(memory.OutOfMemoryError, match="more in whole pages"):
                request()
        held[0].resize(PAGE)  # within the page that it has
        held[1].sleep()
        del held[2]
        assert memory.headroom(sim) == 2 * PAGE


@unsanitized
@pytest.mark.parametrize("kind", ["max_nbytes", "sparse", "pool", "direct"])
def test_unwritten_memory_is_not_free_and_counts_once(kind, monkeypatch):
    memory.init(strategy="direct" if kind == "direct" else "pool")
    start = memory.stats("cpu").rss

    def usage(index):
        """A machine that this process has to itself."""
        return memory.Usage(64 * GiB - (memory.stats("cpu").rss - start), 64 * GiB)

    monkeypatch.setattr(memory.get_backend("cpu"), "usage", usage)
    before, size = memory.headroom("cpu"), 3 * GiB
    most = size if kind == "max_nbytes" else None
    buffer = memory.Buffer("cpu", size, max_nbytes=most, sparse=kind == "sparse")
    if kind == "sparse":
        buffer.commit(0, size)
    slack = start + 64 * MiB if kind == "direct" else 32 * MiB
    for _ in range(2):
        assert size - slack < before - memory.headroom("cpu") < size + 32 * MiB
        buffer.tensor(torch.uint8, 128 * MiB).fill_(1)


def test_a_budget_can_name_places(sim):
    memory.alloc(sim, 1)  # one is open already, and the others are not
    limits = {"sim": "2MiB", "sim:1": "1%", "pinned": None, None: MiB}
    with memory.tag("tenant", limit=limits):
        rooms = [memory.headroom(place) for place in ("sim:0", "sim:1", "cpu")]
        assert rooms == [2 * MiB, GiB // 100, MiB]
        memory.alloc("pinned", 3 * MiB)
        with pytest.raises(memory.OutOfMemoryError, match=r"tag 'tenant', 2\.00 MiB"):
            memory.alloc(sim, 2 * MiB + 1)
        assert memory.last_oom().limit == 2 * MiB
        memory.alloc(sim, 1)
        assert memory.tag_stats(sim)["tenant"].limit == 2 * MiB
        memory.tag("tenant", limit={"cpu": 5})
        assert (memory.headroom("cpu"), memory.alloc(sim, 3 * MiB).nbytes) == (5, 3 * MiB)
        memory.tag("tenant", limit=None)
        memory.alloc("cpu", MiB)


def test_a_budget_by_place_may_come_before_init_and_outlasts_idle_names():
    memory.tag("tenant", limit={"cpu": 5})
    memory.init()
    for number in range(14_000):
        with memory.tag(f"request {number}"):
            pass
    with memory.tag("tenant"):
        assert memory.headroom("cpu") == 5
    with memory.tag("request 13999"):
        assert memory.headroom("cpu") > 5


@pytest.mark.parametrize(
    ("limit", "text"), [({"gpuu": 1}, "gpuu"), ({"cpu": "much"}, "much"), ({"cpu": -1}, "-1")]
)
def test_a_bad_budget_is_named_and_leaves_the_old_one(cpu, limit, text):
    memory.tag("tenant", limit=5)
    with pytest.raises(memory.InvalidValueError, match=text):
        memory.tag("tenant", limit=limit)
    with memory.tag("tenant"):
        assert memory.headroom(cpu) == 5
