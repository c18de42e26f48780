"""What must hold on every place, checked through the public functions."""

from __future__ import annotations

import contextlib
import gc
import random
from collections.abc import Callable, Iterator
from typing import Any

import memory
from memory import Place, PlaceLike, places

CHECKS: dict[str, Callable[[Place], None]] = {}


def _check(function: Callable[[Place], None]) -> None:
    def run(place: Place) -> None:
        memory.release(place)
        before = memory.stat_current("allocated", place)
        function(place)
        memory.get_backend(place).synchronize(place.index or 0)
        memory.release(place)
        _expect(memory.stat_current("allocated", place), before, "allocated bytes afterwards")

    CHECKS[function.__name__.lstrip("_")] = run


def _expect(got: object, wanted: object, what: str) -> None:
    if got != wanted:
        detail = "they differ" if isinstance(got, bytes) else f"got {got!r}, expected {wanted!r}"
        raise AssertionError(f"{what}: {detail}")


def _pattern(nbytes: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(nbytes)


def _filled(place: PlaceLike, data: bytes) -> memory.Allocation:
    block = memory.alloc(place, len(data))
    memory.copy(block, data)
    return block


def _read(handle: Any) -> bytes:
    data = bytearray(handle.nbytes)
    memory.copy(data, handle)
    return bytes(data)


@contextlib.contextmanager
def _limited(place: Place, room: int) -> Iterator[None]:
    before = memory.get_limit(place)
    memory.set_limit(place, memory.stat_current("allocated", place) + room)
    try:
        yield
    finally:
        memory.set_limit(place, before)


@_check
def _describes_itself(place: Place) -> None:
    info = memory.device_info(place)
    _expect(info.place, place, "info.place")
    _expect(bool(info.vendor and info.architecture), True, "a vendor and an architecture")
    with contextlib.suppress(memory.UnsupportedError):
        free, total = memory.usage(place)
        _expect(0 <= free <= total, True, f"0 <= free ({free}) <= total ({total})")


@_check
def _keeps_blocks_apart(place: Place) -> None:
    backend = memory.get_backend(place)
    patterns = [_pattern(n, n) for n in (0, 1, 255, 256, 257, 4096, 300_001, (2 << 20) + 1)]
    blocks = [_filled(place, pattern) for pattern in patterns]
    for block, pattern in zip(blocks, patterns, strict=True):
        _expect(_read(block), pattern, f"the contents of {block}")
        if backend.addressable:
            _expect(block.ptr % backend.alignment, 0, f"the misalignment of {block}")


@_check
def _counts_exactly(place: Place) -> None:
    reserved = memory.stat_current("reserved", place)
    with memory.measure(place) as scope, memory.alloc(place, 1000), memory.alloc(place, 5 << 20):
        _expect(scope.delta, 1000 + (5 << 20), "allocated bytes")
    _expect(scope.peak, 1000 + (5 << 20), "the peak")
    memory.release(place)
    _expect(memory.stat_current("reserved", place), reserved, "reserved bytes after release")


@_check
def _obeys_a_limit(place: Place) -> None:
    gc.collect()  # or the refusal's own collection could make room
    with _limited(place, 1 << 20), memory.alloc(place, 1 << 20):
        try:
            memory.alloc(place, 1)
        except memory.OutOfMemoryError:
            return
    raise AssertionError("an allocation past the limit succeeded")


@_check
def _copies_at_offsets(place: Place) -> None:
    data = _pattern(1000)
    source, target = _filled(place, data), _filled(place, bytes(1000))
    memory.copy(target, source.view(3), 500, dst_offset=7, src_offset=10)
    _expect(_read(target), bytes(7) + data[13:513] + bytes(493), "the target's bytes")


@_check
def _copies_overlaps(place: Place) -> None:
    for nbytes in (1000, (9 << 20) + 3):
        data = _pattern(nbytes)
        block = _filled(place, data)
        memory.copy(block, block, nbytes - 5, dst_offset=5)
        _expect(_read(block), data[:5] + data[:-5], "bytes shifted up")
        memory.copy(block, block, src_offset=5)
        _expect(_read(block), data[:-5] + data[-10:-5], "bytes shifted down")


@_check
def _copies_to_and_from_every_place(place: Place) -> None:
    data = _pattern((8 << 20) + 1)
    for other in places():
        there, back = memory.alloc(other, len(data)), _filled(place, bytes(len(data)))
        memory.copy(there, _filled(place, data))
        memory.copy(back, there)
        _expect(_read(back), data, f"bytes after a trip to {other}")


@_check
def _orders_streams(place: Place) -> None:
    backend, data = memory.get_backend(place), _pattern(4 << 20)
    first, second = (backend.new_stream(place.index or 0, priority) for priority in (0, -1))
    middle, result = memory.alloc(place, len(data), stream=first), memory.alloc("pinned", len(data))
    source = _filled("pinned", data)
    uploaded = memory.copy(middle, source, stream=first)
    source.free()
    _filled("pinned", bytes(len(data)))  # must not land on the source
    if uploaded is None:
        raise AssertionError("a copy on a stream gave no event")
    second.wait_event(uploaded)
    memory.copy(result, middle, stream=second)
    second.synchronize()
    _expect(uploaded.query(), True, "an event that was waited for")
    _expect(_read(result), data, "bytes after two streams")
    with second:
        _expect(backend.current_stream(place.index or 0), second, "the current stream")


@_check
def _views_outlive_handles(place: Place) -> None:
    data = _pattern(4096)
    with _filled(place, data) as block:
        view = block.view(96)
    _filled(place, bytes(4096))
    _expect(_read(view), data[96:], "a view's bytes after free")


@_check
def _tensors_share_and_hold_the_block(place: Place) -> None:
    import torch

    data = _pattern(4096)
    block = _filled(place, data)
    try:
        tensor = block.tensor(torch.int32, (4, 8), offset=256)
    except memory.UnsupportedError:
        return  # tensors are optional
    _expect(memory.place_of(tensor), place, "the tensor's place")
    memory.copy(tensor, bytes(4))
    _expect(_read(block), data[:256] + bytes(4) + data[260:], "the block after a write")
    block.free()
    _filled(place, bytes(4096))
    _expect(_read(tensor), bytes(4) + data[260:384], "a tensor's bytes after free")


@_check
def _buffers_keep_their_contents(place: Place) -> None:
    data, buffer = _pattern(1000), memory.Buffer(place, 1000)
    memory.copy(buffer, data)
    buffer.resize(3 << 20)
    _expect(_read(buffer.to("cpu"))[:1000], data, "bytes after growth")
    try:
        buffer = memory.Buffer(place, 1000, max_nbytes=1 << 30)
    except memory.UnsupportedError:
        return  # virtual memory is optional
    memory.copy(view := buffer.view(), data)
    buffer.resize(3 << 20)
    _expect(_read(buffer)[:1000], data, "bytes after growth in place")
    _expect(buffer.span().address, view.span().address, "the address after growth in place")
