import gc
import pickle

import numpy as np
import pytest
import torch
from accelerate.utils import find_executable_batch_size
from helpers import MiB, allocated, child, filled, read, reserved, together

import device_contexts
import memory


def test_the_error_is_every_callers_type_and_has_the_figures(place):
    memory.set_limit(place, 3 * MiB)
    kept = memory.alloc(place, MiB, tag="weights")
    with pytest.raises(torch.OutOfMemoryError) as caught:
        memory.alloc(place, 2 * MiB + 1)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, memory.OutOfMemoryError) and isinstance(error, MemoryError)
        assert isinstance(error, torch.OutOfMemoryError) and error.cause == "limit"
        (text,) = error.args
        assert text.startswith(f"{place} out of memory.")
        for part in (
            "2097153 bytes",
            "1.00 MiB allocated",
            " cached",
            "of 3.00 MiB",
            "weights 1.00",
        ):
            assert part in text
    assert (allocated(place), memory.stats(place).failures) == (kept.nbytes, 1)
    assert memory.alloc(place, 2 * MiB).nbytes == 2 * MiB


def test_the_error_needs_no_torch():
    assert (
        child("""
        import memory
        memory.init()
        try:
            memory.alloc("cpu", 2**62)
        except RuntimeError as error:
            print(error.cause)
    """)
        == "device"
    )


def test_an_absurd_request_fails_cleanly(place):
    with pytest.raises(memory.OutOfMemoryError, match="Cause: the device"):
        memory.alloc(place, 2**63 - 1)
    assert reserved(place) == 0


def test_fragmentation_is_named(whole_segments):
    memory.init(sim_devices=[{"capacity": "2MiB"}])
    blocks = [memory.alloc("sim", 128 << 10) for _ in range(16)]
    del blocks[::2]
    with pytest.raises(memory.OutOfMemoryError, match="Cause: fragmentation") as caught:
        memory.alloc("sim", 200 << 10)
    assert caught.value.cause == caught.type(str(caught.value)).cause == "fragmentation"


def test_memory_behind_a_paused_stream_is_named_and_is_not_fragmentation():
    memory.init(sim_devices=[{"capacity": "8MiB"}])
    side = device_contexts.get().new_stream()
    block = memory.alloc("sim", 6 * MiB, stream=side)
    side.pause()
    side.launch(int)
    block.free()
    with pytest.raises(
        memory.OutOfMemoryError, match="waits for a stream that is paused"
    ) as caught:
        memory.alloc("sim", 6 * MiB)
    assert caught.value.cause == "device"
    side.resume()
    assert memory.alloc("sim", 6 * MiB).nbytes == allocated("sim")


def test_a_small_device_can_be_filled_to_its_last_byte():
    memory.init(sim_devices=[{"capacity": "4MiB"}])
    blocks = [memory.alloc("sim", n) for n in (3 * MiB + 256, MiB - 512, 256)]
    assert allocated("sim") == sum(block.nbytes for block in blocks) == 4 * MiB


def test_the_cache_follows_the_limit(place):
    blocks = [memory.alloc(place, 8 * MiB) for _ in range(8)]
    del blocks
    memory.set_limit(place, 20 * MiB)
    assert reserved(place) <= 20 * MiB
    for size in (7, 13, 20, 5):
        memory.alloc(place, size * MiB)
        assert reserved(place) <= 22 * MiB
    memory.set_limit(place, None)
    assert memory.alloc(place, 30 * MiB).nbytes


def test_garbage_goes_first_and_then_callbacks_in_turn(place):
    memory.set_limit(place, 2 * MiB)
    calls, cache = [], [memory.alloc(place, MiB)]
    memory.add_reclaimer(lambda *asked: calls.append(asked))
    memory.add_reclaimer(lambda *_: cache.clear())
    memory.add_reclaimer(lambda *_: calls.append("never needed"))
    memory.add_reclaimer(lambda *_: calls.append("removed"))()
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # so that only a refusal collects
    try:
        cycle = [memory.alloc(place, MiB)]
        cycle.append(cycle)
        del cycle
        memory.alloc(place, MiB)
    finally:
        gc.set_threshold(*thresholds)
    assert (calls, len(cache)) == ([], 1)
    memory.alloc(place, 2 * MiB)
    assert (calls, cache) == ([(place, 2 * MiB)], [])


def test_a_callback_may_allocate_and_fail(cpu):
    memory.set_limit(cpu, 10)
    outcomes = []

    def callback(place, nbytes):
        outcomes.append(memory.alloc(place, 5).nbytes)
        with pytest.raises(memory.OutOfMemoryError):
            memory.alloc(place, 11)

    memory.add_reclaimer(callback)
    with memory.record(stacks=True), pytest.raises(memory.OutOfMemoryError, match="20 bytes"):
        memory.alloc(cpu, 20)
    assert outcomes == [5]


@pytest.mark.parametrize("bound", ["limit", "capacity"])
def test_with_room_for_one_block_exactly_one_thread_gets_it(bound):
    memory.init(sim_devices=[{"capacity": "6MiB"}], limit={"cpu": "6MiB"})
    place = "cpu" if bound == "limit" else "sim"
    for _ in range(10):
        results = together(*[lambda: memory.alloc(place, 4 * MiB)] * 2, expected=MemoryError)
        assert sorted(type(each).__name__ for each in results) == ["Allocation", "OutOfMemoryError"]
        for each in results:
            if isinstance(each, memory.Allocation):
                each.free()
        memory.release(place)


@pytest.mark.parametrize(
    "make", ["memory.alloc('cpu', n)", "torch.empty(n, dtype=torch.uint8)", "np.empty(n, np.uint8)"]
)
def test_accelerate_recovers(cpu, make):
    memory.install()
    memory.set_limit(cpu, 10 * MiB)

    @find_executable_batch_size(starting_batch_size=16)
    def step(batch_size):
        eval(make, {"memory": memory, "torch": torch, "np": np, "n": batch_size * MiB})
        return batch_size

    assert 5 <= step() <= 10


class Wrapper:
    def __init__(self, inner):
        self.inner, self.log = inner, []

    def allocate(self, nbytes):
        block = self.inner.allocate(nbytes + 64)
        self.log.append(nbytes)
        block.on_free(lambda: self.log.append(-nbytes))
        return block

    def release(self):
        return self.inner.release()


def test_allocators_wrap_in_layers_and_come_off(place):
    facade, context = memory.allocator_facade(), device_contexts.get(place)
    memory.alloc(place, 1)
    standard = facade.get(place)
    facade.set(place, inner := Wrapper(standard))
    facade.set(place, outer := Wrapper(facade.get(place)))
    assert memory.alloc(place, 10).nbytes == 10
    context.allocator.allocate(20)
    facade.set(place, standard)
    memory.alloc(place, 30)
    assert (outer.log, inner.log) == ([10, -10, 20, -20], [74, -74, 84, -84])


def test_a_wrapped_failure_runs_the_callbacks_once(cpu):
    facade, calls = memory.allocator_facade(), []
    facade.set(cpu, Wrapper(facade.get(cpu)))
    memory.add_reclaimer(lambda *asked: calls.append(asked))
    memory.set_limit(cpu, 0)
    with pytest.raises(memory.OutOfMemoryError):
        memory.alloc(cpu, 1)
    assert len(calls) == memory.stats(cpu).failures == 1


class Supplier:
    def __init__(self, make):
        self.allocate = make

    def release(self):
        return 0


def test_supplied_memory_is_counted_limited_and_kept(cpu):
    memory.allocator_facade().set(cpu, Supplier(lambda n: torch.empty(n, dtype=torch.uint8)))
    view = filled(cpu, b"abcdef").view(2)
    assert (read(view), allocated(), reserved()) == (b"cdef", 6, 6)
    memory.set_limit(cpu, 10)
    with pytest.raises(memory.OutOfMemoryError, match="the limit"):
        memory.alloc(cpu, 5)
    del view
    assert allocated() == reserved() == 0


def test_an_allocator_may_call_alloc_itself(cpu):
    memory.allocator_facade().set(cpu, Supplier(lambda n: memory.alloc("cpu", n, tag="inner")))
    with memory.alloc(cpu, 9):
        assert memory.tag_stats(cpu)["inner"].current == 9


def no_room(nbytes):
    raise MemoryError


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda n: torch.empty(1, dtype=torch.uint8), "has 1 bytes"),
        (lambda n: torch.empty(99, dtype=torch.uint8)[1:], "not aligned"),
        (lambda n: bytes(99), "read-only"),
        (lambda n: None, "NoneType"),
        (lambda n: memory.alloc("pinned", n), "on pinned"),
        (no_room, "cpu out of memory"),
    ],
)
def test_bad_supplies_are_refused(cpu, make, text):
    memory.allocator_facade().set(cpu, Supplier(make))
    with pytest.raises(memory.Error, match=text):
        memory.alloc(cpu, 8)
    assert allocated() == 0


def test_a_reclaimer_is_asked_while_it_frees_after_one_collection(place, monkeypatch):
    memory.set_limit(place, 8 * MiB)
    cache, collections, idle = [memory.alloc(place, MiB) for _ in range(8)], [], []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(1))
    memory.add_reclaimer(lambda *_: idle.append(1) or True)
    memory.add_reclaimer(lambda *_: cache and cache.pop())
    held = memory.alloc(place, 3 * MiB)
    assert (len(cache), len(collections), len(idle)) == (5, 1, 1)
    with pytest.raises(memory.OutOfMemoryError):
        memory.alloc(place, 9 * MiB)  # which no eviction could make fit
    assert len(cache) == 4
    with pytest.raises(memory.OutOfMemoryError):
        memory.alloc(place, 8 * MiB - held.nbytes + 1)
    assert cache == []


@pytest.mark.parametrize("sizes", [(8, 60), (1, 64), (30, 62)])
def test_the_cache_never_causes_a_refusal(sizes):
    """The device is full of cached segments, none of which could hold the request."""
    memory.init(sim_devices=[{"capacity": 64 * MiB}])
    blocks = [memory.alloc("sim", sizes[0] * MiB) for _ in range(60 // sizes[0])]
    del blocks
    assert memory.usage("sim").free < sizes[1] * MiB
    assert memory.alloc("sim", sizes[1] * MiB).nbytes == allocated("sim")


def test_a_budget_costs_no_other_tenant_its_cache(place):
    memory.tag("a", limit=4 * MiB)
    caches = {name: [memory.alloc(place, MiB, tag=name) for _ in range(4)] for name in "ab"}
    memory.add_reclaimer(lambda *_: caches["b"].pop())
    memory.add_reclaimer(lambda *_: caches["b"].pop(), tag="b")
    with pytest.raises(memory.OutOfMemoryError, match="tag 'a'"):
        memory.alloc(place, 2 * MiB, tag="a")
    memory.add_reclaimer(lambda *_: caches["a"].pop(), tag="a")
    memory.alloc(place, 2 * MiB, tag="a")
    assert (len(caches["a"]), len(caches["b"])) == (2, 4)
    with pytest.raises(memory.OutOfMemoryError):
        memory.alloc(place, 5 * MiB, tag="a")  # which no eviction could make fit
    assert (len(caches["a"]), len(caches["b"])) == (1, 4)


def test_a_lone_tenants_budget_asks_any_reclaimer(place):
    with memory.tag("kv", limit=4 * MiB):
        cache = [memory.alloc(place, MiB) for _ in range(4)]
        memory.add_reclaimer(lambda *_: cache.pop())
        memory.alloc(place, 2 * MiB)
    assert len(cache) == 2


def test_a_limit_does_not_empty_the_cache_of_another_place(cpu):
    memory.set_limit(cpu, MiB)
    _full, cache = memory.alloc(cpu, MiB), [memory.alloc("pinned", MiB) for _ in range(9)]
    memory.add_reclaimer(lambda *_: cache.pop())
    with pytest.raises(memory.OutOfMemoryError):
        memory.alloc(cpu, 1)
    assert len(cache) == 8
