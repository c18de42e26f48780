"""check_backend fails each broken back end by name, and neither hangs nor crashes."""

import mmap
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
from helpers import GiB, MiB, filled, pattern, read
from threaded_backend import Event, Stream, Threaded

import device_contexts
import memory
from memory.testing import CHECKS, check_backend


@pytest.fixture(autouse=True)
def _impatient(cpu, monkeypatch):
    monkeypatch.setattr("memory.testing._driver_checks.PATIENCE_SECONDS", 2)


def broken(backend=(), stream=(), event=()):
    event_type = type("BrokenEvent", (Event,), dict(event))
    stream_type = type("BrokenStream", (Stream,), dict(stream, event_type=event_type))
    return type("Broken", (Threaded,), dict(backend, stream_type=stream_type))


def nothing(*args):
    pass


def wrong_error(self, index, nbytes):
    if nbytes > self.capacity:
        raise ValueError("too large")
    return Threaded.allocate(self, index, nbytes)


def limited(self, index, nbytes):
    if sum(map(len, self.blocks.values())) + nbytes > 160 * MiB:
        raise MemoryError(nbytes)
    return Threaded.allocate(self, index, nbytes)


def usage(self, index):
    return memory.Usage(2**40 - sum(map(len, self.blocks.values())), 2**40)


class Range:
    """A mapping of the host, which knows what has been committed."""

    address, page_size = 0, 4096

    def __init__(self, backend, nbytes):
        self.pages = backend.blocks[self] = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        self.committed = set()

    def pages_in(self, offset, nbytes):
        return set(range(offset, offset + nbytes, self.page_size))

    def commit(self, offset, nbytes):
        if nbytes > Threaded.capacity:
            raise MemoryError(nbytes)
        self.committed |= self.pages_in(offset, nbytes)

    def decommit(self, offset, nbytes):
        self.committed -= self.pages_in(offset, nbytes)
        self.pages.madvise(mmap.MADV_DONTNEED, offset, nbytes)


def with_ranges(**methods):
    kind = type("BrokenRange", (Range,), methods)

    def reserve_range(self, index, nbytes):
        if nbytes > 16 * GiB:
            raise MemoryError(nbytes)
        return kind(self, nbytes)

    def bytes_of(self, span):
        if isinstance(span.handle, Range):
            assert span.offset - span.offset % Range.page_size in span.handle.committed
        return Threaded.bytes_of(self, span)

    return broken(
        {
            "reserve_range": reserve_range,
            "bytes_of": bytes_of,
        }
    )


def wipe(self, offset, nbytes):
    self.pages.madvise(mmap.MADV_DONTNEED)
    self.committed |= self.pages_in(offset, nbytes)


def failed_checks(backend):
    memory.register_backend(backend)
    with pytest.raises(AssertionError) as caught:
        check_backend("threaded")
    return set(re.findall(r"^  (\w+): ", str(caught.value), re.M))


BROKEN = {
    "wait_event": (broken(stream={"wait_event": nothing}), {"wait_event_holds_later_work"}),
    "stream": (broken(stream={"synchronize": nothing}), {"stream_synchronize_waits"}),
    "device": (broken({"synchronize": nothing}), {"device_synchronize_waits"}),
    "event": (
        broken(event={"synchronize": nothing}),
        {"event_synchronize_waits", "stream_synchronize_waits"},
    ),
    "always done": (broken(event={"query": lambda _: True}), {"query_tells_when_work_is_done"}),
    "never done": (broken(event={"query": lambda _: False}), {"query_tells_when_work_is_done"}),
    "wrong error": (broken({"allocate": wrong_error}), {"allocate_raises_memory_error"}),
    "leak": (broken({"free": nothing}), {"free_gives_memory_back"}),
    "leak, by usage": (broken({"free": nothing, "usage": usage}), {"free_gives_memory_back"}),
    "leak, until full": (
        broken({"free": nothing, "allocate": limited}),
        {"free_gives_memory_back"},
    ),
    "usage": (broken({"usage": lambda *_: memory.Usage(9, 8)}), {"usage_is_free_then_total"}),
    "no commit": (with_ranges(commit=nothing), {"ranges_commit_and_decommit"}),
    "no decommit": (with_ranges(decommit=nothing), {"ranges_commit_and_decommit"}),
    "odd pages": (with_ranges(page_size=3000), {"ranges_commit_and_decommit"}),
    "commit wipes": (with_ranges(commit=wipe), {"ranges_commit_and_decommit"}),
    "decommit wipes": (with_ranges(decommit=wipe), {"ranges_commit_and_decommit"}),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_each_fault_fails_the_check_that_names_it(fault):
    backend, names = BROKEN[fault]
    assert failed_checks(backend) == names


def test_a_queued_copy_with_no_streams_fails_every_check_that_could_crash():
    queue = ThreadPoolExecutor(1).submit
    methods = {name: getattr(memory.Backend, name) for name in ("new_stream", "synchronize")}
    methods["copy"] = lambda self, dst, src, stream: queue(self.move, dst, src)
    memory.register_backend(broken(methods))
    for check in (check_backend, CHECKS["copies_overlaps"]):
        with pytest.raises(
            AssertionError, match="before it was done, and there is no `new_stream`"
        ):
            check("threaded")


def test_a_call_that_hangs_is_a_failure(monkeypatch):
    monkeypatch.setattr("memory.testing._conformance._MOST_SECONDS", 2)
    end = threading.Event()
    try:
        assert "device_synchronize_waits" in failed_checks(
            broken({"synchronize": lambda *_: end.wait()})
        )
    finally:
        end.set()


def test_a_correct_back_end_passes_after_a_failed_run():
    memory.register_backend(backend := Threaded())
    backend.copy = lambda dst, src, stream: Threaded.copy(
        backend, attrs.evolve(dst, offset=0), src, stream
    )
    with pytest.raises(AssertionError, match="copies_at_offsets") as kept:
        check_backend("threaded")
    del backend.copy
    check_backend("threaded")
    assert kept.value.__cause__ is not None


def test_an_outside_stream_is_given_only_its_own_events():
    memory.init(sim_devices=1)
    memory.register_backend(Threaded)
    outside, sim = (device_contexts.get(kind).new_stream() for kind in ("threaded", "sim"))
    data = pattern(9 * MiB)
    there, back = memory.alloc("threaded", len(data)), memory.alloc("sim", len(data))
    outside.wait_stream(sim)
    memory.copy(there, filled("sim", data, stream=sim), stream=outside)
    memory.copy(back, there, stream=sim)
    assert read(back) == data


def test_the_inherited_launch_comes_after_earlier_work():
    memory.register_backend(Threaded)
    stream, order = device_contexts.get("threaded").new_stream(), []
    stream.queue(threading.Event().wait, 0.2)
    stream.queue(order.append, "earlier")
    stream.launch(order.append, "launched")
    assert order == ["earlier", "launched"]


def test_a_span_is_behind_queued_copies_and_holds_its_block():
    memory.register_backend(backend := Threaded())
    ctx, gate, seen = device_contexts.get("threaded"), threading.Event(), []
    earlier, block, side = ctx.buffer(300), ctx.buffer(8), ctx.new_stream()
    side.queue(gate.wait)
    memory.copy(block, b"abcdefgh", stream=side)
    span = block.view(2, 3).span()
    ctx.stream.queue(lambda: seen.append(bytes(backend.bytes_of(span))))
    gate.set()
    ctx.synchronize()
    block.free()
    assert seen == [b"cde"]
    assert memory.stat_current("allocated", "threaded") == earlier.nbytes + 8


def test_an_outside_back_end_can_have_virtual_memory():
    memory.register_backend(with_ranges())
    check_backend("threaded")
    buffer = memory.Buffer("threaded", 3, max_nbytes=MiB)
    memory.copy(buffer, b"abc")
    buffer.resize(5000)
    buffer.sleep()
    assert memory.stats("threaded").reserved == 0
    buffer.wake()
    assert (read(buffer)[:3], buffer.span().handle.committed) == (b"abc", {0, 4096})
    arena = memory.Buffer("threaded", MiB, sparse=True)
    arena.commit(8192, 4096)
    assert (arena.span().handle.committed, arena.committed) == ({8192}, 4096)
    assert isinstance(memory.alloc("threaded", 1).span().handle, Range)
