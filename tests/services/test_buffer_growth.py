"""How a Buffer with no max_nbytes grows."""

import contextlib
import threading

import pytest
import torch
from helpers import KiB, MiB, allocated, filled, pattern, read, reserved

import device_contexts
import memory
from memory.testing import inject_failure


def buffer_of(place, data, **options):
    buffer = memory.Buffer(place, len(data), **options)
    memory.copy(buffer, data)
    return buffer


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("bound", ["limit", "tag"])
def test_it_grows_within_a_limit_that_has_no_room_for_two(place, bound, exported):
    memory.set_limit(place, 10 * MiB) if bound == "limit" else memory.tag("kv", limit=10 * MiB)
    buffer = buffer_of(place, data := pattern(6 * MiB), tag="kv")
    _neighbour = memory.alloc(place, 2 * MiB)
    if exported:
        buffer.tensor(torch.float32)  # and dropped
    buffer.resize(6 * MiB + 4096)
    assert read(buffer)[: 6 * MiB] == data
    assert memory.stat_peak("allocated", place) == allocated(place) == 8 * MiB + 4096
    before = memory.stats(place)
    with pytest.raises(memory.OutOfMemoryError, match="limit") as caught:
        buffer.resize(11 * MiB)
    assert ("tag 'kv'" in str(caught.value)) == (bound == "tag")
    assert (read(buffer)[: 6 * MiB], allocated(place)) == (data, before.allocated)
    assert (memory.stats(place).frees, buffer.capacity) == (before.frees, 6 * MiB + 4096)


def test_a_second_try_works_while_the_first_error_is_held(place):
    memory.set_limit(place, 10 * MiB)
    buffer = memory.Buffer(place, 6 * MiB)
    try:
        buffer.resize(12 * MiB)
    except memory.OutOfMemoryError:
        buffer.resize(7 * MiB)
    assert allocated(place) == 7 * MiB


@pytest.mark.parametrize("hold", [lambda b: b.view(), lambda b: b.tensor(torch.uint8)])
def test_a_block_that_something_else_holds_counts_beside_the_new(place, hold):
    memory.set_limit(place, 10 * MiB)
    buffer = buffer_of(place, data := pattern(6 * MiB))
    holder = hold(buffer)
    with pytest.raises(memory.OutOfMemoryError):
        buffer.resize(6 * MiB + 4096)
    memory.set_limit(place, None)
    buffer.resize(40 * MiB)
    memory.copy(buffer, bytes(6 * MiB))
    assert (read(holder), allocated(place)) == (data, 46 * MiB)


@pytest.mark.parametrize("start", [100, 300 * KiB, MiB + 64, 5 * MiB + 12345])
def test_contents_survive_every_way_of_growing(cpu, start):
    buffer, blockers = buffer_of(cpu, data := pattern(start)), []
    for step in (1, 5000, MiB, 3 * MiB + 7, 9 * MiB, 70 * MiB, 1):
        blockers.append(filled(cpu, b"x" * min(buffer.nbytes, 2 * MiB)))
        buffer.resize(len(data) + step)
        memory.copy(buffer, more := pattern(step, step), dst_offset=len(data))
        data += more
        assert read(buffer) == data
    assert all(set(read(each)) == set(b"x") for each in blockers)
    del buffer, blockers
    memory.release()
    assert allocated() == reserved() == memory.stats(cpu).segments == 0


@pytest.mark.parametrize("call", ["allocate", "copy"])
def test_a_failing_device_leaves_the_old_block_counted(sim, call):
    buffer = buffer_of(sim, data := pattern(4 * MiB), tag="kv")
    with inject_failure(call, times=99), pytest.raises(memory.Error):
        buffer.resize(8 * MiB)
    assert (read(buffer), memory.tag_stats(sim)["kv"].current) == (data, 4 * MiB)
    buffer.free()
    assert allocated(sim) == 0


def test_pages_do_not_move_under_a_queued_copy(sim):
    stream, out = device_contexts.get(sim).new_stream(), memory.alloc(sim, 40 * MiB)
    buffer, _blocker = buffer_of("cpu", data := pattern(40 * MiB)), memory.alloc("cpu", 2 * MiB)
    stream.pause()
    event = memory.copy(out, buffer, stream=stream)
    buffer.resize(90 * MiB)
    stream.resume()
    event.synchronize()
    assert read(out) == data


def test_growth_goes_through_a_replaced_slot_or_allocator_and_needs_no_slot_of_its_own(cpu):
    utils, sizes = memory.MemoryUtils.instance(), []
    buffer = buffer_of(cpu, b"abc")

    def spy(place, nbytes):
        sizes.append(nbytes)
        return before.alloc(place, nbytes)

    with utils.override(alloc=spy) as before:
        buffer.resize(100)
    utils.init(memory.MemoryMethods(alloc=spy, copy=before.copy))
    buffer.resize(200)
    utils.init(before)

    class Spy:
        allocate, release = staticmethod(lambda n: spy(cpu, n)), int

    memory.allocator_facade().set(cpu, Spy)
    buffer.resize(300)
    assert (sizes, read(buffer)[:3]) == ([100, 200, 300], b"abc")


def test_the_old_blocks_callbacks_run_when_it_grows_in_place(cpu):
    buffer, freed = memory.Buffer(cpu, 100), []
    buffer.on_free(lambda: freed.append(allocated()))
    ptr = buffer.ptr
    buffer.resize(5000)
    assert (buffer.ptr, freed) == (ptr, [5000])
    buffer.free()
    assert freed == [5000]


def test_a_reclaimer_that_exports_the_buffer_keeps_its_bytes(cpu):
    buffer, cache, taken = (
        buffer_of(cpu, data := pattern(40 * MiB)),
        [memory.alloc(cpu, MiB * 2)],
        [],
    )

    def reclaim(place, nbytes):
        taken.append(buffer.view())
        memory.set_limit(cpu, None)

    memory.add_reclaimer(reclaim)
    memory.set_limit(cpu, 50 * MiB)
    buffer.resize(80 * MiB)
    memory.copy(buffer, bytes(40 * MiB))
    assert (read(taken[0]), len(cache)) == (data, 1)


def test_another_thread_may_export_it_while_it_grows(cpu):
    buffer, stop, seen = buffer_of(cpu, b"\7" * (3 * MiB)), threading.Event(), set()

    def look():
        while not stop.is_set():
            with contextlib.suppress(memory.InvalidValueError):
                seen.update(buffer.tensor(torch.uint8, 3 * MiB)[::4096].tolist())

    (reader := threading.Thread(target=look)).start()
    for step in range(4, 60):
        _blocker = memory.alloc(cpu, 2 * MiB)
        buffer.resize(step * MiB)
    stop.set()
    reader.join()
    assert seen == {7}
