"""Sparse Buffers, and Buffers that shrink."""

import copy
import mmap
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    SAMPLES,
    GiB,
    MiB,
    allocated,
    child,
    pattern,
    read,
    reserved,
    together,
    unsanitized,
    verify_pools,
)
from hypothesis import given
from hypothesis import strategies as st
from seeded import SEEDED

import device_contexts
import memory
from memory.testing import inject_failure

PAGE = mmap.PAGESIZE


@pytest.fixture(params=["cpu", "sim:0"])
def paged(request):
    memory.init(sim_devices=[{"capacity": "256MiB"}])
    return memory.Place.of(request.param)


def put(buffer, offset, data):
    buffer.commit(offset, len(data))
    memory.copy(buffer, data, dst_offset=offset)


def test_only_committed_pages_count_and_tensors_span_it_all(paged):
    arena = device_contexts.get(paged).buffer(64 * GiB, sparse=True, tag="kv")
    pages = arena.tensor(torch.uint8, (64 * GiB // PAGE, PAGE))
    assert (arena.sparse, arena.page_size, arena.nbytes) == (True, PAGE, 64 * GiB)
    assert (arena.committed, allocated(paged), reserved(paged)) == (0, 0, 0)
    arena.commit(GiB, 3 * PAGE)
    pages[GiB // PAGE + 1].fill_(7)
    arena.commit(GiB + PAGE, 4 * PAGE)  # which overlaps
    arena.decommit(GiB + 2 * PAGE, PAGE)
    arena.decommit(0, GiB)  # where there is none
    assert arena.committed == allocated(paged) == reserved(paged) == 4 * PAGE
    assert memory.tag_stats(paged)["kv"] == (4 * PAGE, 5 * PAGE, None)
    assert pages[GiB // PAGE + 1].sum() == 7 * PAGE
    assert "sparse with" in repr(arena)
    del arena, pages
    assert allocated(paged) == reserved(paged) == 0


@pytest.mark.parametrize("place", ["cpu", "sim:0"])
@SEEDED
@given(st.lists(st.tuples(st.sampled_from("ccdds"), st.integers(0, 31), st.integers(0, 12))))
def test_it_matches_a_set_of_pages(place, steps):
    memory.shutdown()
    memory.init(sim_devices=1, limit={place: 24 * PAGE})
    arena, marks = memory.Buffer(place, 32 * PAGE, sparse=True), {}
    for number, (step, first, count) in enumerate(steps):
        pages = range(first, min(first + count, 32))
        if step == "s":
            arena.sleep(to="pinned")
            assert (allocated(place), allocated("pinned")) == (0, len(marks) * PAGE)
            arena.wake()
        elif step == "d":
            arena.decommit(first * PAGE, len(pages) * PAGE)
            marks = {page: mark for page, mark in marks.items() if page not in pages}
        elif len({*marks, *pages}) > 24:
            with pytest.raises(memory.OutOfMemoryError):
                arena.commit(first * PAGE, len(pages) * PAGE, reclaim=False)
        else:
            arena.commit(first * PAGE, len(pages) * PAGE)
            for page in set(pages) - set(marks):
                marks[page] = pattern(8, number * 32 + page)
                memory.copy(arena, marks[page], dst_offset=page * PAGE)
        assert allocated(place) == reserved(place) == arena.committed == len(marks) * PAGE
        assert {page: read(arena.view(page * PAGE, 8)) for page in marks} == marks
        verify_pools()


@unsanitized
def test_the_memory_really_goes_back(paged):
    arena = memory.Buffer(paged, GiB, sparse=True)
    arena.commit(0, 128 * MiB)
    arena.tensor(torch.uint8, 128 * MiB).fill_(1)
    before = memory.stats("cpu").rss
    arena.decommit(MiB, 63 * MiB)
    for offset in range(64 * MiB, 128 * MiB, 2 * MiB):
        arena.decommit(offset, MiB)
    assert before - memory.stats("cpu").rss > 90 * MiB
    assert arena.tensor(torch.uint8, MiB, 127 * MiB).min() == 1


@pytest.mark.parametrize(
    ("offset", "nbytes", "error", "text"),
    [
        (1, PAGE, memory.InvalidValueError, f"offset.*page_size, {PAGE}, got 1"),
        (0, 100, memory.InvalidValueError, "nbytes.*got 100"),
        (MiB, PAGE, memory.InvalidValueError, f"offset {MiB} lie beyond"),
        (2**62, 2**62, memory.InvalidValueError, "lie beyond"),
        (-PAGE, PAGE, memory.InvalidValueError, f"offset.*-{PAGE}"),
        (0, 4096.0, memory.InvalidTypeError, r"nbytes.*4096\.0"),
    ],
)
def test_a_bad_range_is_named(paged, offset, nbytes, error, text):
    arena = memory.Buffer(paged, MiB, sparse=True)
    for call in (arena.commit, arena.decommit):
        with pytest.raises(error, match=text):
            call(offset, nbytes)


def test_what_cannot_have_holes_says_so(paged):
    with pytest.raises(memory.UnsupportedError, match=r"pinned.*sparse"):
        memory.Buffer("pinned", MiB, sparse=True)
    with pytest.raises(memory.InvalidTypeError, match=r"sparse.*'yes'"):
        memory.Buffer(paged, MiB, sparse="yes")
    with pytest.raises(memory.UnsupportedError, match=r"commit\(\).*sparse=True"):
        memory.Buffer(paged, max_nbytes=MiB).commit(0, PAGE)
    arena = memory.Buffer(paged, MiB, sparse=True)
    with pytest.raises(memory.InvalidValueError, match="max_nbytes"):
        arena.resize(MiB + 1)
    arena.sleep(keep=False)
    with pytest.raises(memory.StateError, match="asleep"):
        arena.commit(0, PAGE)
    arena.free()
    with pytest.raises(memory.FreedError):
        arena.decommit(0, PAGE)


def test_a_copy_over_a_hole_raises(paged):
    arena = memory.Buffer(paged, MiB, sparse=True)
    arena.commit(0, PAGE)
    for end in (arena, arena.tensor(None), np.asarray(arena.view())):
        with pytest.raises(memory.StateError, match=f"dst includes bytes {PAGE} to {PAGE + 1}"):
            memory.copy(end, bytes(PAGE + 1))
        with pytest.raises(memory.StateError, match=r"src.*not committed"):
            read(end)


def test_touching_a_hole_faults_but_for_a_read_on_cpu():
    code = """
        import os, resource, signal, numpy, memory
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # not a sanitizer's handler
        memory.init(sim_devices=1)
        for place in ("sim:0", "cpu"):
            arena = memory.Buffer(place, 1 << 30, sparse=True)
            array, page = numpy.frombuffer(arena.view(), numpy.uint8), arena.page_size
            arena.commit(0, 3 * page)
            arena.decommit(page, page)
            for use in ("array[0] = 1", "array[page]", "array[page] = 1", "array[3 * page] = 1"):
                if not os.fork():
                    exec(use)
                    os._exit(0)
                print(int(os.WIFSIGNALED(os.wait()[1])), end="")
    """
    assert child(code, env={"PYTHONWARNINGS": "ignore"}) == "01110011"


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


@unsanitized
def test_many_holes_do_not_use_up_the_processs_mappings(cpu):
    before, arena = mappings(), memory.Buffer(cpu, 80_000 * PAGE, sparse=True)
    array = np.asarray(arena.view())
    for offset in range(0, arena.nbytes, 2 * PAGE):
        arena.commit(offset, PAGE)
        array[offset] = 1
    assert (mappings() - before < 17_000, arena.committed) == (True, 40_000 * PAGE)
    arena.commit(0, arena.nbytes)
    assert mappings() - before < 50  # runs that were written apart have merged
    for offset in range(PAGE, arena.nbytes, 2 * PAGE):
        arena.decommit(offset, PAGE)
    assert (mappings() - before < 17_000, array[:: 2 * PAGE].min()) == (True, 1)
    arena.decommit(0, arena.nbytes)
    assert mappings() - before < 50


@pytest.mark.parametrize("work", ["copy", "launch"])
def test_decommit_does_not_wait_and_leaves_pages_under_queued_work(work):
    memory.init(sim_devices=1)
    arena, side = memory.Buffer("sim", MiB, sparse=True), device_contexts.get().new_stream()
    put(arena, 0, data := pattern(2 * PAGE))
    out, tensor = bytearray(2 * PAGE), arena.tensor(None, 2 * PAGE)
    side.pause()
    if work == "copy":
        memory.copy(out, tensor, stream=side)
    else:  # on a stream that is not recorded
        side.launch(lambda: out.__setitem__(slice(None), tensor.numpy().tobytes()))
    arena.decommit(0, MiB)
    assert (arena.committed, allocated("sim"), reserved("sim")) == (0, 0, 2 * PAGE)
    verify_pools()
    arena.commit(PAGE, PAGE)  # which takes one of them back
    side.resume()
    side.synchronize()
    assert (out, allocated("sim"), reserved("sim")) == (data, PAGE, PAGE)
    assert read(arena.view(PAGE, PAGE)) == data[PAGE:]


def test_pages_that_are_taken_back_are_written_after_the_old_work(sim):
    arena, side = memory.Buffer(sim, PAGE, sparse=True), device_contexts.get(sim).new_stream()
    arena.commit(0, PAGE)
    tensor, own = arena.tensor(None, 3), device_contexts.get(sim).stream
    side.pause()
    memory.copy(tensor, b"old", stream=side)
    arena.decommit(0, PAGE)
    arena.commit(0, PAGE)
    own.launch(tensor.fill_, 7)
    threading.Timer(0.05, side.resume).start()
    side.synchronize(), own.synchronize()
    assert tensor.tolist() == [7] * 3


def test_pages_of_the_host_wait_for_a_queued_copy_too(sim):
    arena, side = memory.Buffer("cpu", MiB, sparse=True), device_contexts.get(sim).new_stream()
    put(arena, 0, data := pattern(PAGE))
    target = memory.alloc(sim, PAGE)
    side.pause()
    event = memory.copy(target, arena, PAGE, stream=side)
    arena.decommit(0, PAGE)
    side.resume()
    event.synchronize()
    assert (read(target), reserved("cpu")) == (data, 0)


def test_pages_that_leave_on_other_threads_do_not_upset_their_owner(sim):
    arena, side = memory.Buffer(sim, 8 * PAGE, sparse=True), device_contexts.get(sim).new_stream()
    done = threading.Event()

    def owner():
        try:
            for step in range(500):
                put(arena, step % 8 * PAGE, data := pattern(PAGE, step))
                assert read(arena.view(step % 8 * PAGE, PAGE)) == data
                side.launch(int)
                arena.decommit(step % 8 * PAGE, PAGE)
        finally:
            done.set()

    def poller():
        while not done.is_set():
            side.synchronize()

    together(owner, poller)
    side.synchronize()
    assert reserved(sim) == 0


def test_a_failure_half_way_changes_nothing(sim):
    arena = memory.Buffer(sim, MiB, sparse=True)
    put(arena, PAGE, data := pattern(PAGE))
    failure = inject_failure("allocate", after=1, error=memory.BackendError("broken"))
    with failure, pytest.raises(memory.BackendError):
        arena.commit(0, 3 * PAGE)
    assert (arena.committed, memory.usage(sim).free) == (PAGE, GiB - PAGE)
    assert read(arena.view(PAGE, PAGE)) == data
    with inject_failure("free"), pytest.raises(memory.BackendError):
        arena.decommit(PAGE, PAGE)
    assert (allocated(sim), reserved(sim)) == (0, PAGE)
    arena.commit(0, PAGE)  # which tries that again
    assert reserved(sim) == PAGE


def test_autograd_hears_of_a_decommit(paged):
    arena = memory.Buffer(paged, MiB, sparse=True)
    arena.commit(0, PAGE)
    loss = (torch.ones(4, requires_grad=True) * arena.tensor(torch.float32, 4)).sum()
    arena.decommit(0, PAGE)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_copies_by_value_have_the_committed_pages_alone(paged):
    arena = memory.Buffer(paged, 8 * GiB + 5, sparse=True)
    put(arena, GiB, data := pattern(PAGE))
    arena.commit(8 * GiB, PAGE)
    memory.copy(arena, b"tail.", dst_offset=8 * GiB)
    saved = pickle.dumps(arena)
    assert len(saved) < 2 * PAGE
    for other in (pickle.loads(saved), copy.deepcopy(arena), arena.to("cpu")):
        assert (other.sparse, other.nbytes, other.committed) == (True, 8 * GiB + 5, 2 * PAGE)
        assert (read(other.view(GiB, PAGE)), read(other.view(8 * GiB))) == (data, b"tail.")
    small = memory.Buffer(paged, MiB, sparse=True)
    put(small, PAGE, data)
    assert read(small.to("pinned"))[PAGE : 2 * PAGE] == data


def test_the_sample_of_a_sparse_buffer_opens(cpu):
    arena = pickle.loads((SAMPLES / "buffer-2.pickle").read_bytes())
    assert (arena.sparse, arena.nbytes, read(arena.view(MiB, 5))) == (True, 4 * MiB, b"pages")
    assert memory.tag_stats(cpu)["sample"].current == arena.committed == PAGE


def test_a_sparse_buffer_with_max_nbytes_grows_and_shrinks_by_addresses(paged):
    arena = memory.Buffer(paged, PAGE, sparse=True, max_nbytes=GiB)
    arena.resize(MiB)
    arena.commit(0, MiB)
    arena.resize(PAGE + 1)
    arena.shrink_to_fit()
    assert (arena.capacity, arena.committed) == (PAGE + 1, 2 * PAGE)


EXPORTS = {
    "tensor": lambda buffer: buffer.tensor(torch.uint8, 8, 3 * MiB - 8),
    "first tensor": lambda buffer: buffer.alloc(3 * MiB),
    "slice": lambda buffer: buffer.tensor(torch.uint8, 3 * MiB)[-8:],
    "view": lambda buffer: buffer.view(3 * MiB - 8, 8),
    "array": lambda buffer: np.asarray(buffer.view(0, 3 * MiB)),
    "dlpack": lambda buffer: torch.from_dlpack(buffer.view(0, 3 * MiB)),
}


@pytest.mark.parametrize("most", [GiB, None])
@pytest.mark.parametrize("export", EXPORTS)
def test_shrinking_keeps_what_is_in_use_and_no_more(paged, export, most):
    buffer = memory.Buffer(paged, 16 * MiB, max_nbytes=most, tag="kv")
    memory.copy(buffer, data := pattern(16 * MiB))
    kept, ptr = EXPORTS[export](buffer), buffer.ptr
    buffer.alloc(16 * MiB)  # a burst, whose tensor has gone
    buffer.resize(100)
    buffer.shrink_to_fit()
    assert (buffer.nbytes, buffer.capacity, allocated(paged)) == (100, 3 * MiB, 3 * MiB)
    assert (buffer.ptr, read(kept)[-8:]) == (ptr, data[3 * MiB - 8 : 3 * MiB])
    del kept
    buffer.shrink_to_fit()
    assert (read(buffer), memory.tag_stats(paged)["kv"].current) == (data[:100], 100)
    assert most is None or (buffer.ptr, reserved(paged)) == (ptr, PAGE)
    buffer.resize(0)
    buffer.shrink_to_fit()
    memory.release()
    assert allocated(paged) == reserved(paged) == 0
    assert buffer.alloc(MiB).fill_(1).sum() == MiB


def test_any_buffer_shrinks_and_never_leaves_an_export_behind(place):
    buffer = memory.Buffer(place, 8 * MiB)
    memory.copy(buffer, b"abc")
    tensor = buffer.alloc(3)
    memory.set_limit(place, MiB)  # which it is over already
    buffer.shrink_to_fit()
    assert tensor.data_ptr() == buffer.ptr
    del tensor
    buffer.shrink_to_fit()
    assert (read(buffer), buffer.capacity, allocated(place)) == (b"abc", 3, 3)
