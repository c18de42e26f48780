"""Buffers with max_nbytes: growth in place, sleep and wake."""

import copy
import pickle
import threading

import numpy as np
import pytest
import torch
from helpers import GiB, MiB, allocated, filled, mapping_flags, pattern, read, reserved, unsanitized

import device_contexts
import memory
from memory.testing import inject_failure


@pytest.fixture(params=["cpu-pool", "cpu-direct", "cpu-torch", "sim:0-pool", "sim:0-direct"])
def place(request):
    name, strategy = request.param.split("-")
    memory.init(sim_devices=[{"capacity": "64MiB"}] * 2, strategy={name: strategy})
    return memory.Place.of(name)


@pytest.fixture
def sim():
    memory.init(sim_devices=[{"capacity": "16MiB"}])
    return memory.Place("sim", 0)


def cache_of(place, data, **options):
    buffer = memory.Buffer(place, len(data), max_nbytes=64 * GiB, **options)
    memory.copy(buffer, data)
    return buffer


def test_it_grows_in_place_and_only_its_capacity_counts(place):
    buffer = device_contexts.get(place).buffer(max_nbytes=64 * GiB, tag="kv")
    ptr = buffer.ptr
    assert (allocated(place), reserved(place), buffer.max_nbytes) == (0, 0, 64 * GiB)
    first, view = buffer.alloc(3, torch.int32).fill_(7), buffer.view()
    buffer.reserve(5000)
    buffer.resize(3 * MiB + 1)
    later = buffer.alloc((2, MiB), torch.int32)
    later[0, 1] = 8
    assert (buffer.ptr, first.tolist()) == (ptr, [7, 8, 7])
    assert np.frombuffer(view, np.int32).tolist() == [7, 8, 7]
    assert memory.place_of(later[1, -1:]) is place
    buffer.resize(10)
    stats = memory.stats(place)
    assert stats.allocated_peak == stats.reserved_peak == buffer.capacity == 8 * MiB
    assert memory.tag_stats(place)["kv"] == (8 * MiB, 8 * MiB, None)
    buffer.free()
    assert (first.tolist(), allocated(place)) == ([7, 8, 7], 8 * MiB)
    del first, later, view
    assert allocated(place) == reserved(place) == 0
    assert memory.usage("sim:0").free == 64 * MiB
    with pytest.raises(LookupError):  # its addresses have gone back too
        mapping_flags(ptr)


def test_it_keeps_the_tags_that_it_was_made_under(place):
    with memory.tag("engine", limit=4 * MiB):
        buffer = memory.Buffer(place, max_nbytes=GiB, tag="kv")
    with memory.tag("step", limit=MiB):
        buffer.resize(3 * MiB)
        buffer.sleep(keep=False)
        buffer.wake()
        with pytest.raises(memory.OutOfMemoryError, match="tag 'engine'"):
            buffer.resize(5 * MiB)
        block = memory.alloc(place, 10)
    held = {name: each.current for name, each in memory.tag_stats(place).items()}
    assert held == {"engine": 3 * MiB, "kv": 3 * MiB, "step": block.nbytes}


def test_growing_past_the_most_is_refused(place):
    buffer = memory.Buffer(place, 5, max_nbytes=100)
    for grow in (buffer.resize, buffer.reserve, buffer.alloc):
        with pytest.raises(memory.InvalidValueError, match=r"101 bytes.*max_nbytes, 100"):
            grow(101)
    with pytest.raises(memory.InvalidValueError, match=r"101 bytes.*max_nbytes, 100"):
        memory.Buffer(place, 101, max_nbytes=100)
    buffer.resize(100)
    assert allocated(place) == 100


@pytest.mark.parametrize("most", [-1, 2**63, True, 1.5, "1GiB"])
def test_a_bad_most_is_named(place, most):
    with pytest.raises(memory.Error, match=f"max_nbytes.*{most!r}"):
        memory.Buffer(place, max_nbytes=most)


def test_an_absurd_range_or_growth_is_out_of_memory(place):
    with pytest.raises(memory.OutOfMemoryError, match=f"address space.*max_nbytes={2**62}"):
        memory.Buffer(place, max_nbytes=2**62)
    buffer = memory.Buffer(place, 5, max_nbytes=2**44)
    with pytest.raises(memory.OutOfMemoryError, match="the device"):
        buffer.resize(2**44)
    assert buffer.capacity == allocated(place) == 5


def test_a_place_or_a_buffer_that_cannot_says_so(sim):
    with pytest.raises(memory.UnsupportedError, match=r"pinned.*max_nbytes"):
        memory.Buffer("pinned", max_nbytes=MiB)
    plain = memory.Buffer(sim, 5)
    for call in (plain.sleep, plain.wake):
        with pytest.raises(memory.UnsupportedError, match="max_nbytes"):
            call()
    assert (plain.asleep, plain.max_nbytes) == (False, None)


@pytest.mark.parametrize("bound", ["limit", "tag", "capacity"])
def test_no_room_to_grow_loses_nothing_and_the_last_byte_can_be_had(sim, bound):
    most = 16 * MiB if bound == "capacity" else 10 * MiB
    memory.set_limit(sim, most if bound == "limit" else None)
    memory.tag("kv", limit=most if bound == "tag" else None)
    buffer = cache_of(sim, data := pattern(6 * MiB), tag="kv")
    memory.alloc(sim, 4 * MiB)  # now cached, which must not stand in the way
    with pytest.raises(memory.OutOfMemoryError) as caught:
        buffer.resize(most + 1)
    assert caught.value.cause == ("device" if bound == "capacity" else "limit")
    assert (read(buffer), allocated(sim)) == (data, 6 * MiB)
    memory.release(sim)
    assert reserved(sim) == 6 * MiB
    memory.alloc(sim, 4 * MiB)
    buffer.resize(most)
    assert read(buffer)[: 6 * MiB] == data


def test_growth_asks_the_reclaimers(place):
    memory.set_limit(place, 4 * MiB)
    buffer, others = cache_of(place, b"abc"), [memory.alloc(place, 3 * MiB)]
    memory.add_reclaimer(lambda *_: others.clear())
    buffer.resize(4 * MiB)
    assert (others, read(buffer)[:3]) == ([], b"abc")


def test_the_cache_makes_way_as_it_grows(cpu):
    memory.alloc(cpu, 100 * MiB)
    buffer = memory.Buffer(cpu, max_nbytes=GiB)
    for size in range(1, 101):
        buffer.resize(size * MiB)
    assert memory.stat_peak("reserved", cpu) < 112 * MiB


def test_sleep_parks_a_devices_contents_and_wake_brings_them_back(sim):
    buffer = cache_of(sim, data := pattern(12 * MiB), tag="kv")
    tensor, ptr = buffer.tensor(torch.uint8), buffer.ptr
    saved = (torch.ones(4, requires_grad=True) * buffer.tensor(torch.int32, 4)).sum()
    buffer.resize(100)  # earlier tensors reach further, so all of the capacity is kept
    for _ in range(2):
        buffer.sleep()
        buffer.sleep()
        assert (buffer.asleep, allocated(sim), allocated("cpu")) == (True, 0, 12 * MiB)
        assert (buffer.ptr, buffer.nbytes, buffer.capacity) == (ptr, 100, 12 * MiB)
        filled(sim, bytes(16 * MiB))
        buffer.wake()
        buffer.wake()
        assert (buffer.asleep, allocated(sim), allocated("cpu")) == (False, 12 * MiB, 0)
        assert (read(tensor), buffer.ptr, buffer.nbytes) == (data, ptr, 100)
    saved.backward()


@unsanitized
def test_sleep_without_keep_gives_the_pages_back(place):
    buffer = memory.Buffer(place, 60 * MiB, max_nbytes=GiB)
    tensor = buffer.tensor(torch.float32).fill_(1)
    loss = (torch.ones(4, requires_grad=True) * tensor[:4]).sum()
    before = memory.stats("cpu").rss
    buffer.sleep(keep=False)
    assert before - memory.stats("cpu").rss > 55 * MiB
    assert allocated(place) == reserved(place) == allocated("cpu") == 0
    buffer.wake()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    memory.copy(buffer, np.float32(5).tobytes())
    assert (tensor[0], allocated(place)) == (5, 60 * MiB)


def test_the_host_has_nowhere_to_park(cpu):
    buffer = cache_of(cpu, b"abc")
    with pytest.raises(memory.UnsupportedError, match="keep=False"):
        buffer.sleep()
    with pytest.raises(memory.InvalidTypeError, match="'no'"):
        buffer.sleep("no")
    assert (buffer.asleep, read(buffer)) == (False, b"abc")


def test_our_calls_on_a_sleeping_buffer_raise(place):
    buffer = cache_of(place, b"abcd")
    view, tensor, array = buffer.view(), buffer.tensor(torch.uint8), np.asarray(buffer.view())
    buffer.sleep(keep=False)
    for call in (
        buffer.view,
        lambda: buffer.tensor(torch.uint8),
        lambda: buffer.alloc(1),
        lambda: buffer.alloc(100),
        lambda: buffer.resize(1),
        lambda: buffer.reserve(100),
        lambda: buffer.to("cpu"),
        lambda: pickle.dumps(buffer),
        lambda: torch.from_dlpack(buffer),
        lambda: memoryview(view),
        *(lambda end=end: read(end) for end in (buffer, view, tensor, array)),
        *(lambda end=end: memory.copy(end, b"x") for end in (buffer, view, tensor, array)),
    ):
        with pytest.raises(memory.StateError, match=r"asleep.*wake"):
            call()
    assert ("asleep" in repr(buffer), allocated(place)) == (True, 0)


@pytest.mark.parametrize("obstacle", ["capacity", "limit", "allocate", "copy", "synchronize"])
def test_a_failed_wake_leaves_it_asleep_with_its_contents(sim, obstacle):
    buffer = cache_of(sim, data := pattern(12 * MiB))
    buffer.sleep()
    other = memory.alloc(sim, 8 * MiB * (obstacle == "capacity"))
    memory.set_limit(sim, 12 * MiB - 1 if obstacle == "limit" else None)
    real = obstacle in ("capacity", "limit")
    error = memory.BackendError if obstacle in ("copy", "synchronize") else memory.OutOfMemoryError
    times = 1 if error is memory.BackendError else 99
    with inject_failure("info" if real else obstacle, times=times), pytest.raises(error):
        buffer.wake()
    assert (buffer.asleep, allocated(sim)) == (True, other.nbytes)
    other.free()
    memory.set_limit(sim, None)
    buffer.wake()
    assert read(buffer) == data


def test_no_room_to_park_leaves_it_awake(sim):
    buffer = cache_of(sim, data := pattern(MiB))
    memory.set_limit("cpu", 100)
    with pytest.raises(memory.OutOfMemoryError, match="cpu out of memory"):
        buffer.sleep()
    assert (buffer.asleep, read(buffer)) == (False, data)


@pytest.mark.parametrize("own", [False, True])
def test_sleep_waits_for_queued_work(sim, own):
    side = device_contexts.get(sim).new_stream()
    buffer = cache_of(sim, b"old", stream=side if own else None)
    side.pause()
    memory.copy(buffer, b"new", stream=side)
    threading.Timer(0.1, side.resume).start()
    buffer.sleep()
    buffer.wake()
    assert read(buffer) == b"new"


def test_its_pages_outlast_work_that_is_queued_when_it_is_dropped(sim):
    side, out = device_contexts.get(sim).new_stream(), bytearray(3)
    side.pause()
    event = memory.copy(out, cache_of(sim, b"abc", stream=side), stream=side)
    assert (allocated(sim), reserved(sim) > 0) == (0, True)
    side.resume()
    event.synchronize()
    assert (out, reserved(sim)) == (b"abc", 0)


@pytest.mark.parametrize("nbytes", [0, MiB])
def test_freeing_a_sleeping_buffer_drops_what_was_parked(sim, nbytes):
    buffer, freed = cache_of(sim, bytes(nbytes)), []
    buffer.on_free(lambda: freed.append(1))
    buffer.sleep()
    buffer.wake()
    buffer.sleep()
    buffer.free()
    assert (allocated("cpu"), allocated(sim), freed) == (0, 0, [1])
    with pytest.raises(memory.FreedError):
        buffer.wake()


def test_copies_by_value_keep_the_most_and_a_move_does_not(place):
    buffer = cache_of(place, b"abc")
    for other in (copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        assert (read(other), other.max_nbytes) == (b"abc", 64 * GiB)
    assert (read(moved := buffer.to("pinned")), moved.max_nbytes) == (b"abc", None)


def test_a_trace_follows_it(place):
    with memory.record() as trace:
        buffer = cache_of(place, b"abc")
        buffer.resize(MiB)
        buffer.sleep(keep=False)
        buffer.wake()
    snapshot = trace.snapshot()
    events = snapshot["device_traces"][snapshot["device_memory"]["places"].index(str(place))]
    assert [e["size"] for e in events if e["action"] == "alloc"] == [3, MiB, MiB]
    signs = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
    assert sum(signs.get(e["action"], 0) * e["size"] for e in events) == reserved(place) == MiB
