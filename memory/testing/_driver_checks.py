"""What the library takes on trust from a back end, checked by calling its methods directly.

A broken one could crash or hang the library, so these come first. They wait only for what they can
see, and they never free memory that failed work may still be writing.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import time
from collections.abc import Callable

import memory
from memory import Place, Span, Stream
from memory._native.system import trim_malloc
from memory.backends.torch_tensors import means_no_room

CHECKS: dict[str, Callable[[Place], None]] = {}
PATIENCE_SECONDS = 10.0

_SIZE, _MARK = 8 << 20, 64
_COPIES_AHEAD = 12  # which keep a stream busy while the check looks at it
_abandoned: list[_Bench] = []


class _Bench:
    """Two blocks on the device, and host memory for each direction."""

    def __init__(self, place: Place) -> None:
        self.place, self.backend, self.index = place, memory.get_backend(place), place.index or 0
        self._host = [bytearray(b"\1" * _MARK), bytearray(_MARK), bytearray(_SIZE)]
        self.mark, self.result, self.filler = map(_host_span, self._host)
        self.block, self.busy = self.allocate(), self.allocate()
        self.last: Span | None = None  # one more, which a failure must not drop
        self.stream = self.backend.new_stream(self.index, 0)

    def allocate(self) -> Span:
        handle = self.backend.allocate(self.index, _SIZE)
        address = self.backend.address(handle) if self.backend.addressable else 0
        return Span(self.place, handle, 0, address, _SIZE)

    def free(self, span: Span) -> None:
        self.backend.free(self.index, span.handle, _SIZE)

    def upload_late(self) -> None:
        for _ in range(_COPIES_AHEAD):
            self.backend.copy(self.busy, self.filler, self.stream)
        self.backend.copy(self.block.part(0, _MARK), self.mark, self.stream)

    def download(self, stream: Stream) -> None:
        self.backend.copy(self.result, self.block.part(0, _MARK), stream)

    def queue_round_trip(self) -> None:
        self.upload_late()
        self.download(self.stream)

    def fill(self, span: Span) -> None:
        """Writes all of a span of `_SIZE` bytes, and waits for that."""
        self.result.memory()[:] = bytes(_MARK)
        self.backend.copy(span, self.filler, self.stream)
        self.backend.copy(self.block.part(0, _MARK), self.mark, self.stream)
        self.download(self.stream)
        self.wait_for(self.stream, self.has_arrived)

    def move_mark(self, *route: Span) -> bool:
        """Copies the first bytes of each to the next, and those of the last to `result`."""
        self.result.memory()[:] = bytes(_MARK)
        for src, dst in itertools.pairwise((*route, self.result)):
            self.backend.copy(dst.part(0, _MARK), src.part(0, _MARK), self.stream)
        self.stream.synchronize()
        return self.has_arrived()

    def has_arrived(self) -> bool:
        return self.result.memory() == self.mark.memory()

    def wait_for(self, stream: Stream, is_done: Callable[[], bool]) -> None:
        """A driver may start work only when it is waited for, and a broken wait may end early."""
        stream.record_event().synchronize()
        if not _soon(is_done):
            raise AssertionError("`copy` never delivered its bytes")

    def expect_arrived(self, after: str) -> None:
        if self.has_arrived():
            return
        self.wait_for(self.stream, self.has_arrived)
        if type(self.backend).new_stream is memory.Backend.new_stream:
            raise AssertionError("`copy` returned before it was done, and there is no `new_stream`")
        raise AssertionError(f"{after} before the stream's work was done")


def _host_span(data: bytearray) -> Span:
    address = ctypes.addressof(ctypes.c_char.from_buffer(data))
    return Span(Place("cpu"), None, 0, address, len(data))


def _soon(is_true: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not is_true():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0005)
    return True


def _check(function: Callable[[_Bench], None]) -> None:
    def run(place: Place) -> None:
        if place.is_host:  # the library's own, with no driver behind it
            return
        bench = _Bench(place)
        _abandoned.append(bench)
        function(bench)
        bench.stream.synchronize()
        bench.free(bench.block)
        bench.free(bench.busy)
        _abandoned.remove(bench)

    CHECKS[function.__name__.lstrip("_")] = run


@_check
def _allocate_raises_memory_error(bench: _Bench) -> None:
    try:
        handle = bench.backend.allocate(bench.index, 1 << 50)
    except Exception as error:
        if not means_no_room(error):
            raise AssertionError(f"`allocate` must raise MemoryError, got {error!r}") from error
    else:  # it gives pages when they are first used
        bench.backend.free(bench.index, handle, 1 << 50)


@_check
def _query_tells_when_work_is_done(bench: _Bench) -> None:
    bench.queue_round_trip()
    if not _soon(bench.stream.record_event().query):
        raise AssertionError(f"an event's `query` was still false after {PATIENCE_SECONDS:g} s")
    bench.expect_arrived("an event's `query` was true")


@_check
def _event_synchronize_waits(bench: _Bench) -> None:
    bench.queue_round_trip()
    bench.stream.record_event().synchronize()
    bench.expect_arrived("an event's `synchronize` returned")


@_check
def _stream_synchronize_waits(bench: _Bench) -> None:
    bench.queue_round_trip()
    bench.stream.synchronize()
    bench.expect_arrived("a stream's `synchronize` returned")


@_check
def _device_synchronize_waits(bench: _Bench) -> None:
    bench.queue_round_trip()
    bench.backend.synchronize(bench.index)
    bench.expect_arrived("the back end's `synchronize` returned")


@_check
def _wait_event_holds_later_work(bench: _Bench) -> None:
    # The block is given a value that the download shows if it comes too early.
    bench.mark.memory()[:] = b"\2" * _MARK
    bench.queue_round_trip()
    bench.wait_for(bench.stream, bench.has_arrived)
    bench.mark.memory()[:] = b"\1" * _MARK
    bench.result.memory()[:] = bytes(_MARK)
    other = bench.backend.new_stream(bench.index, 0)
    bench.upload_late()
    other.wait_event(bench.stream.record_event())
    bench.download(other)
    bench.wait_for(other, lambda: all(bench.result.memory()))
    if not bench.has_arrived():
        raise AssertionError("work that came after `wait_event` ran before the event")


@_check
def _usage_is_free_then_total(bench: _Bench) -> None:
    with contextlib.suppress(memory.UnsupportedError):
        free, total = bench.backend.usage(bench.index)
        if not 0 <= free <= total:
            raise AssertionError(f"`usage` gave {free} bytes free of {total}")


@_check
def _ranges_commit_and_decommit(bench: _Bench) -> None:
    try:
        addresses = bench.backend.reserve_range(bench.index, 32 * _SIZE)
    except memory.UnsupportedError:
        return
    page = addresses.page_size
    if page < 1 or page & (page - 1):
        raise AssertionError(f"`page_size` is {page}, which is no power of 2")
    step = max(_SIZE, page)
    kept = bench.last = Span(bench.place, addresses, step, addresses.address + step, _MARK)
    addresses.commit(step, step)
    is_marked = bench.move_mark(bench.mark, kept)
    # If bytes do not arrive at all, other checks say why.
    if not is_marked and bench.move_mark(bench.mark, bench.block):
        raise AssertionError(f"after `commit({step}, {step})` those pages did not keep a write")
    changes = [
        (addresses.commit, 0),
        (addresses.commit, 2 * step),
        (addresses.decommit, 0),
        (addresses.decommit, 2 * step),
        (addresses.decommit, 2 * step),  # which has no pages now
    ]
    for change, offset in changes:
        change(offset, step)
        if is_marked and not bench.move_mark(kept):
            call = f"`{change.__name__}({offset}, {step})`"
            raise AssertionError(f"{call} changed bytes that it was to keep")

    def use_the_range() -> None:
        nonlocal offset
        offset = (offset + step) % (32 * _SIZE)
        addresses.commit(offset, step)
        bench.fill(Span(bench.place, addresses, offset, addresses.address + offset, _SIZE))
        addresses.decommit(offset, step)

    addresses.decommit(step, step)
    _gives_memory_back(bench, "decommit", use_the_range)


@_check
def _free_gives_memory_back(bench: _Bench) -> None:
    def use_a_block() -> None:
        block = bench.last = bench.allocate()
        bench.fill(block)
        bench.free(block)

    _gives_memory_back(bench, "free", use_a_block)


def _gives_memory_back(bench: _Bench, call: str, use: Callable[[], None]) -> None:
    import psutil

    def taken() -> int:
        with contextlib.suppress(memory.UnsupportedError):
            return -bench.backend.usage(bench.index).free
        trim_malloc()
        return int(psutil.Process().memory_info().rss)

    rounds = 8
    growth: list[int] = []
    try:
        while len(growth) < 3:  # since a cache fills at first, and other programs take memory too
            before = taken()
            for _ in range(rounds):
                use()
            growth.append(taken() - before)
            if growth[-1] < rounds * _SIZE // 2:
                return
    except MemoryError as error:
        raise AssertionError(f"`{call}` leaks: what it freed was followed by {error!r}") from error
    raise AssertionError(f"`{call}` leaks: {memory.format_size(sum(growth))} never came back")
