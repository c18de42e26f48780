"""A refusal takes only the steps that can help, and none at all on request."""

import gc

import pytest
from helpers import GiB, MiB, reserved

import memory


@pytest.fixture
def steps(monkeypatch):
    """The collections, and the calls of a reclaimer."""
    memory.init(sim_devices=[{"capacity": "16MiB"}])
    taken = []
    monkeypatch.setattr("gc.collect", lambda: taken.append("collect"))
    memory.add_reclaimer(lambda *_: taken.append("reclaimer"))
    return taken


def request_of(call, place):
    """For 8 MiB more."""
    if call == "alloc":
        return lambda **options: memory.alloc(place, 8 * MiB, **options)
    if call == "commit":
        arena = memory.Buffer(place, GiB, sparse=True)
        return lambda **options: arena.commit(0, 8 * MiB, **options)
    if call in ("wake", "wake a tag"):
        sleeper = memory.Buffer(place, 8 * MiB, max_nbytes=GiB, tag="engine")
        sleeper.sleep(keep=False)
        return lambda **o: sleeper.wake(**o) if call == "wake" else memory.wake("engine", **o)
    buffer = memory.Buffer(place, 1, max_nbytes=GiB if "paged" in call else None)
    return lambda **options: getattr(buffer, call.split()[0])(8 * MiB, **options)


@pytest.mark.parametrize(("place", "limit"), [("cpu", 16 * MiB), ("sim", 16 * MiB), ("sim", None)])
@pytest.mark.parametrize(
    "call", ["alloc", "resize", "reserve", "resize paged", "commit", "wake", "wake a tag"]
)
def test_without_reclaim_it_is_refused_at_once(steps, call, place, limit):
    memory.set_limit(place, limit)
    request, other = request_of(call, place), memory.alloc(place, 10 * MiB)
    for count in (1, 2):
        with pytest.raises(memory.OutOfMemoryError) as caught:
            request(reclaim=False)
        assert caught.value.cause == memory.last_oom().cause == ("limit" if limit else "device")
        assert (steps, memory.stats(place).failures) == ([], count)
    with pytest.raises(memory.InvalidTypeError, match=r"reclaim.*'no'"):
        request(reclaim="no")
    with pytest.raises(memory.OutOfMemoryError):
        request()
    assert steps == ["collect", "reclaimer"]
    other.free()  # into the place's own cache, which is no obstacle
    request(reclaim=False)


def test_it_holds_through_a_slot_and_an_allocator_of_the_users(steps):
    memory.set_limit("cpu", MiB)
    _held, utils, facade = memory.alloc("cpu", MiB), memory.MemoryUtils(), memory.allocator_facade()
    inner = facade.get("cpu")

    class Wrapper:
        def allocate(self, nbytes):
            return inner.allocate(nbytes)

        def release(self):
            steps.append("release")

    facade.set("cpu", Wrapper())
    with utils.override(alloc=lambda place, nbytes: before.alloc(place, nbytes)) as before:  # noqa: SIM117
        with pytest.raises(memory.OutOfMemoryError):
            memory.alloc("cpu", 1, reclaim=False)
    assert steps == []


def test_there_is_no_collection_while_the_collector_is_off(steps):
    _held = memory.alloc("sim", 10 * MiB)
    gc.disable()
    try:
        with pytest.raises(memory.OutOfMemoryError):
            memory.alloc("sim", 10 * MiB)
    finally:
        gc.enable()
    assert steps == ["reclaimer"]


@pytest.mark.parametrize("place", ["cpu", "sim", "pinned"])
def test_a_budget_empties_no_cache(steps, place):
    _held = memory.alloc(place, MiB, tag="tenant")
    memory.alloc(place, 8 * MiB)
    before = reserved(place)
    with memory.tag("tenant", limit=MiB), pytest.raises(memory.OutOfMemoryError):
        memory.alloc(place, 1)
    assert reserved(place) == before > 8 * MiB


def test_a_request_that_cannot_fit_alone_costs_no_cache_and_no_collection(steps):
    memory.alloc("sim", 8 * MiB)
    with pytest.raises(memory.OutOfMemoryError):
        memory.Buffer("sim", max_nbytes=GiB, tag=memory.tag("kv", limit=MiB).name).resize(2 * MiB)
    assert (steps, reserved("sim")) == (["reclaimer"], 8 * MiB)


def test_a_reclaimer_sees_the_refusal_that_it_is_to_avert(sim):
    with memory.tag("old", limit=1), pytest.raises(memory.OutOfMemoryError):
        memory.alloc("cpu", 2)
    earlier, seen = memory.last_oom(), []
    memory.tag("tenant", limit=4 * MiB)
    held = [memory.alloc(sim, 3 * MiB, tag="tenant")]
    memory.add_reclaimer(lambda *_: (seen.append(memory.last_oom()), held.clear()), tag="tenant")
    memory.alloc(sim, 2 * MiB, tag="tenant")
    assert [tuple(each.as_dict().values()) for each in seen] == [
        ("sim:0", 2 * MiB, 3 * MiB, 4 * MiB, "limit", "tenant")
    ]
    assert (memory.last_oom(), memory.stats(sim).failures) == (earlier, 0)
