import ctypes
import runpy
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    FREE_THREADED,
    ROOT,
    MiB,
    allocated,
    eventually,
    filled,
    pattern,
    read,
    reserved,
    together,
)

import device_contexts
import memory


@pytest.fixture
def ctx(sim):
    return device_contexts.get(sim)


def paused(ctx):
    stream = ctx.new_stream()
    stream.pause()
    stream.launch(int)
    return stream


def test_work_runs_later_in_order_on_another_thread(ctx):
    stream, log = paused(ctx), []
    for i in range(20):
        stream.launch(lambda i: log.append((i, threading.get_ident(), ctx.current_stream())), i)
    event = stream.record_event()
    assert not log and not event.query()
    stream.resume()
    event.synchronize()
    assert [i for i, _, _ in log] == list(range(20))
    assert log[0][1] != threading.get_ident() and log[0][2] is stream


def test_a_stream_waits_for_another(ctx):
    first, second, log = paused(ctx), ctx.new_stream(-1), []
    first.launch(log.append, 1)
    second.wait_stream(first)
    second.launch(log.append, 2)
    assert second.priority == -1 and not second.can_wait()
    first.resume()
    ctx.synchronize()
    assert log == [1, 2]


def test_a_failure_in_launched_work_surfaces_once(ctx):
    ctx.stream.launch(divmod, 1, 0)
    memory.release()
    with pytest.raises(memory.BackendError, match="ZeroDivisionError"):
        ctx.synchronize()
    ctx.synchronize()


def test_launched_work_may_use_the_library_and_inherits_grad_modes(ctx):
    results = []
    with torch.inference_mode():
        x = torch.ones(1)
        ctx.stream.launch(x.add_, 1)
    ctx.stream.launch(lambda: results.append(read(filled(ctx.place, b"inside"))))
    ctx.synchronize()
    assert (x.item(), results) == (2, [b"inside"])


SOURCES = {
    "view": lambda place, data: filled(place, data).view(100),
    "tensor slice": lambda place, data: filled(place, data).tensor(torch.uint8)[100:],
    "array slice": lambda place, data: np.asarray(filled(place, data).view())[100:],
    "foreign tensor": lambda place, data: torch.tensor(list(data), dtype=torch.uint8)[100:],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_queued_copy_keeps_its_source(place, kind):
    ctx, data = device_contexts.get("sim:0"), pattern(5000)
    stream, target = paused(ctx), memory.alloc(ctx.place, 4900)
    event = memory.copy(target, SOURCES[kind](place, data), stream=stream)
    others = [filled(place, bytes(5000)), torch.zeros(5000, dtype=torch.uint8)]
    stream.resume()
    event.synchronize()
    assert read(target) == data[100:]
    del others, target
    assert allocated(place) == 0


def test_a_queued_copy_keeps_its_target_and_then_lets_go(ctx):
    stream, target, source = paused(ctx), bytearray(4), filled(ctx.place, b"late")
    event = memory.copy(target, source, stream=stream)
    with pytest.raises(BufferError):
        target.clear()
    stream.resume()
    event.synchronize()
    assert target == b"late"
    target.clear()


def test_a_copy_is_queued_behind_the_current_stream(ctx):
    block, out, side = filled(ctx.place, b"old"), bytearray(3), ctx.new_stream()
    with paused(ctx) as current:
        current.launch(memory.copy, block, b"new")
        event = memory.copy(out, block, stream=side)
    assert not event.query()
    current.resume()
    event.synchronize()
    assert out == b"new"


def test_a_busy_streams_memory_serves_that_stream_alone(ctx):
    side = paused(ctx)
    ptr = memory.alloc(ctx.place, 100, stream=side).ptr
    other = memory.alloc(ctx.place, 100)
    assert abs(other.ptr - ptr) >= 2 * MiB
    with side:
        block = memory.alloc(ctx.place, 100)
    assert block.ptr == ptr
    assert memory.in_same_stream(block.tensor(torch.uint8)[5:], side)
    assert not memory.in_same_stream(block, ctx.stream)
    with pytest.raises(memory.PlaceError, match="stream of sim:0"):
        memory.alloc("sim:1", 1, stream=side)
    with pytest.raises(memory.InvalidValueError, match="has no stream"):
        memory.in_same_stream(torch.ones(1), side)


@pytest.mark.parametrize("through", [lambda b: b, lambda b: b.tensor(torch.int16, (5, 10)).T[3:]])
def test_a_recorded_stream_covers_work_queued_after_the_call(ctx, through):
    block, side = memory.alloc(ctx.place, 100), ctx.new_stream()
    ptr = block.ptr
    memory.record_stream(through(block), side)
    side.pause()
    side.launch(int)
    del block
    assert memory.alloc(ctx.place, 100).ptr != ptr
    side.resume()
    side.synchronize()
    assert memory.alloc(ctx.place, 100).ptr == ptr


def test_an_exported_pinned_block_waits_for_the_current_streams(ctx):
    with paused(ctx) as current:
        plain = memory.alloc("pinned", 100).ptr
        ptr = memory.alloc("pinned", 100).tensor(torch.uint8).data_ptr()
        assert plain == ptr != memory.alloc("pinned", 100).ptr
    current.resume()
    current.synchronize()
    assert memory.alloc("pinned", 100).ptr == ptr


@pytest.mark.parametrize("neighbour", [False, True])
def test_memory_idle_in_another_streams_pool_is_used(neighbour):
    memory.init(sim_devices=[{"capacity": "8MiB"}])
    ctx = device_contexts.get()
    side = ctx.new_stream()
    memory.alloc(ctx.place, 8 * MiB, stream=side)
    kept = memory.alloc(ctx.place, 2 * MiB * neighbour, stream=side)
    block = memory.alloc(ctx.place, 6 * MiB)
    assert memory.in_same_stream(block, ctx.stream)
    assert allocated(ctx.place) == kept.nbytes + block.nbytes


def test_an_allocation_waits_for_deferred_blocks_but_not_behind_a_paused_stream():
    memory.init(sim_devices=[{"capacity": "8MiB"}])
    ctx, gate = device_contexts.get(), threading.Event()
    side = paused(ctx)
    side.launch(gate.wait)
    memory.record_stream(memory.alloc(ctx.place, 8 * MiB), side)
    with pytest.raises(memory.OutOfMemoryError):
        memory.alloc(ctx.place, 8 * MiB)
    side.resume()
    threading.Timer(0.1, gate.set).start()
    assert memory.alloc(ctx.place, 8 * MiB).nbytes == reserved(ctx.place)


def test_a_segment_is_not_freed_under_its_streams_queued_work(ctx):
    stream = paused(ctx)
    memory.alloc(ctx.place, 4 * MiB, stream=stream)
    assert memory.release(ctx.place) == 0
    stream.resume()
    stream.synchronize()
    assert memory.usage(ctx.place).free == memory.usage(ctx.place).total


def test_a_plain_copy_waits_for_work_left_on_the_blocks_own_stream(sim):
    ctx = device_contexts.DeviceContextPool(own_stream=True).get(sim)
    with ctx.buffer(4) as old:
        ctx.stream.launch(time.sleep, 0.1)
        ctx.stream.launch(ctypes.memset, old.ptr, 9, 4)  # as a kernel does, holding nothing
    memory.copy(new := ctx.buffer(4), b"abcd")
    ctx.synchronize()
    assert read(new) == b"abcd"


def test_a_launched_copy_does_not_wait_for_a_stream_that_waits_for_it(ctx):
    block, side = ctx.buffer(3), ctx.new_stream()
    side.pause()
    side.launch(memory.copy, block, b"abc")
    ctx.stream.wait_stream(side)
    side.resume()
    together(ctx.synchronize)
    assert read(block) == b"abc"


@pytest.mark.parametrize("name", ["pinned", "sim:0"])
def test_growth_keeps_what_the_buffers_stream_has_yet_to_write(ctx, name):
    side = ctx.new_stream()
    buffer = memory.Buffer(name, 3, stream=side)
    side.launch(time.sleep, 0.1)
    memory.copy(buffer, b"abc", stream=side)
    buffer.resize(5000)
    assert read(buffer)[:3] == b"abc"


def test_waits_take_torch_streams_and_name_what_is_neither(ctx):
    ctx.stream.wait_stream(torch.cpu.current_stream())
    for wait in (ctx.stream.wait_stream, ctx.stream.wait_event):
        with pytest.raises(memory.InvalidTypeError, match="got None"):
            wait(None)


@pytest.mark.parametrize(("busy", "segments"), [(False, 1), (True, 2)])
def test_streams_that_take_turns_share_the_cache_once_that_is_safe(
    whole_segments, ctx, busy, segments
):
    streams = [paused(ctx) if busy else ctx.new_stream() for _ in range(2)]
    with memory.record() as trace:
        starts = [memory.alloc(ctx.place, 32 * MiB, stream=streams[i % 2]).ptr for i in range(50)]
    events = [event["action"] for each in trace.snapshot()["device_traces"] for event in each]
    assert events.count("segment_alloc") == len(set(starts)) == segments
    assert (len(set(starts[::2])), len(set(starts[1::2]))) == (1, 1)


def test_a_segment_passes_on_when_its_stream_is_past_the_free_though_still_busy(
    whole_segments, ctx
):
    side, earlier, later = ctx.new_stream(), threading.Event(), threading.Event()
    side.launch(earlier.wait, 30)
    ptr = memory.alloc(ctx.place, 32 * MiB, stream=side).ptr
    first = memory.alloc(ctx.place, 32 * MiB)
    passed = side.record_event()
    side.launch(later.wait, 30)
    earlier.set()
    passed.synchronize()
    assert first.ptr != ptr == memory.alloc(ctx.place, 32 * MiB).ptr
    later.set()


@pytest.mark.parametrize("place", ["cpu", "pinned"])
@pytest.mark.parametrize("holds_its_block", [False, True])
def test_releasing_the_host_does_not_wait_for_a_stuck_device(ctx, place, holds_its_block):
    side, gate = ctx.new_stream(), threading.Event()
    side.launch(gate.wait)
    memory.record_stream(memory.alloc(place if holds_its_block else ctx.place, 100), side)
    memory.alloc(place, 8 * MiB)
    try:
        before = reserved(place)
        (released,) = together(lambda: memory.release(place))
        # A free-threaded Python leaves an object's end to the thread that made it.
        assert (before - reserved(place) if FREE_THREADED else released) >= 8 * MiB
    finally:
        gate.set()


def test_a_dropped_stream_takes_its_cache_with_it_after_its_blocks_and_work(ctx):
    stream = paused(ctx)
    block, resume, stream = (
        memory.alloc(ctx.place, 1, stream=stream),
        stream.resume,
        weakref.ref(stream),
    )
    block.free()
    assert reserved(ctx.place) == 2 * MiB
    resume()
    del resume
    assert eventually(lambda: stream() is None and reserved(ctx.place) == 0)


def test_a_back_ends_own_stream_is_kept_until_its_work_is_done(cpu):
    done = threading.Event()

    class Queue(memory.Stream):
        def record_event(self):
            return SimpleNamespace(query=done.is_set, synchronize=done.wait)

    memory.register_backend(runpy.run_path(ROOT / "examples/opaque_backend.py")["ToyBackend"])
    stream = Queue()
    stream.place, stream.backend = memory.Place("toy", 0), memory.get_backend("toy")
    memory.alloc("toy", 1, stream=stream)
    stream = weakref.ref(stream)
    assert (stream() is not None, reserved("toy")) == (True, 2 * MiB)
    done.set()
    memory.alloc("pinned", 1)  # any call that polls
    assert (stream(), reserved("toy")) == (None, 0)


def write_later(stream, block, byte):
    """As a kernel does, holding nothing."""
    stream.launch(ctypes.memset, block.ptr, byte, block.nbytes)


@pytest.mark.parametrize("name", ["sim:0", "pinned", "cpu"])
@pytest.mark.parametrize("end", ["src", "dst"])
def test_a_queued_copy_waits_for_the_stream_that_a_block_belongs_to(ctx, name, end):
    third, side, other = paused(ctx), ctx.new_stream(), filled(ctx.place, b"\1")
    write_later(third, block := memory.alloc(name, 1, stream=third), 7)
    event = memory.copy(*((other, block) if end == "src" else (block, other)), stream=side)
    assert not eventually(event.query, 0.05)
    third.resume()
    event.synchronize()
    assert read(block) == read(other) == (b"\7" if end == "src" else b"\1")


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("name", ["sim:0", "pinned"])
@pytest.mark.parametrize("hazard", ["read after write", "write after read", "write after write"])
def test_our_copies_of_the_same_bytes_keep_their_order(ctx, name, hazard, queued):
    first, second = ctx.new_stream(), ctx.new_stream() if queued else None
    block, earlier, later = (
        filled(at, data) for at, data in ((name, b"0"), ("sim", b"1"), ("cpu", b"2"))
    )
    first.launch(time.sleep, 0.05)
    memory.copy(*((earlier, block) if hazard.endswith("read") else (block, earlier)), stream=first)
    memory.copy(*((later, block) if hazard.startswith("read") else (block, later)), stream=second)
    ctx.synchronize()
    expected = {"read after write": b"111", "write after read": b"202", "write after write": b"212"}
    assert read(block) + read(earlier) + read(later) == expected[hazard]


def test_copies_of_other_bytes_and_two_reads_still_overlap(ctx):
    first, second, block = paused(ctx), ctx.new_stream(), filled(ctx.place, b"abcd")
    memory.copy(block, b"x", stream=first)
    memory.copy(bytearray(1), block.view(2, 1), stream=first)
    events = [
        memory.copy(block, b"y", dst_offset=1, stream=second),
        memory.copy(bytearray(1), block.view(2, 1), stream=second),
    ]
    assert eventually(lambda: all(each.query() for each in events))
    first.resume()


READERS = {
    "buffer": lambda block: bytes(block.view()),
    "dlpack": lambda block: np.from_dlpack(block).tobytes(),
    "tensor": lambda block: block.tensor(None).numpy().tobytes(),
}


@pytest.mark.parametrize("reader", READERS)
def test_the_host_reads_any_block_once_our_copy_has_written_it(ctx, reader):
    side, block = ctx.new_stream(), filled("pinned", b"old")
    side.launch(time.sleep, 0.05)
    memory.copy(block, filled(ctx.place, b"new"), stream=side)
    assert READERS[reader](block) == b"new"


def test_a_dlpack_copy_waits_for_the_blocks_stream(ctx):
    side = ctx.new_stream()
    block = filled(ctx.place, b"\0", stream=side)
    side.launch(time.sleep, 0.05)
    write_later(side, block, 7)
    assert np.from_dlpack(block, copy=True).tolist() == [7]


WORKSPACES = {
    "empty": lambda ctx: ctx.empty(100),
    "buffer": lambda ctx: ctx.buffer(100).tensor(None),
    "alloc": lambda ctx: ctx.buffer().alloc(100),
}


@pytest.mark.parametrize("how", WORKSPACES)
def test_a_contexts_tensor_is_safe_on_the_current_stream_too(ctx, how):
    ctx.stream.pause()
    with ctx.buffer(100) as last_holder:
        write_later(ctx.stream, last_holder, 9)
    with ctx.new_stream() as other:
        ptr = (tensor := WORKSPACES[how](ctx)).data_ptr()
        other.launch(ctypes.memset, ptr, 1, 100)
        assert not eventually(other.record_event().query, 0.05)
        ctx.stream.resume()
        other.synchronize()
        assert tensor.tolist() == [1] * 100
        other.pause()
        other.launch(int)
    del tensor
    assert ctx.empty(100).data_ptr() != ptr
    other.resume()


def test_a_workspace_waits_for_the_stream_that_had_it_last(ctx):
    scratch = ctx.buffer(4)
    with paused(ctx) as other:
        other.launch(scratch.alloc(4).fill_, 1)
    ctx.stream.launch(scratch.alloc(4).fill_, 2)
    assert not eventually(ctx.stream.record_event().query, 0.05)
    other.resume()
    ctx.synchronize()
    assert read(scratch) == b"\2" * 4


@pytest.mark.parametrize("strategy", ["pool", "direct"])
def test_exported_pinned_blocks_do_not_pile_up_behind_a_slow_stream(strategy):
    memory.init(sim_devices=1, strategy={"pinned": strategy})
    with paused(device_contexts.get()) as slow:
        threading.Timer(0.5, slow.resume).start()
        for _ in range(200):
            memory.alloc("pinned", 2 * MiB).tensor(None)
    assert 60 * MiB < memory.stat_peak("reserved", "pinned") < 100 * MiB


def test_they_are_refused_behind_one_that_never_goes_on(ctx, monkeypatch):
    monkeypatch.setattr("memory.backends.pending._PATIENCE_SECONDS", 0.1)
    with paused(ctx) as stuck, pytest.raises(memory.OutOfMemoryError, match="paused or failing"):
        for _ in range(200):
            memory.alloc("pinned", 2 * MiB).tensor(None)
    stuck.resume()
