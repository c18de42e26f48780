"""Runs a trace through the real pool, or a model of torch's, on made-up addresses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, cast

import numpy as np

from memory._native.handles import Allocation
from memory._native.pages import MadeUpPages
from memory._native.torch_policy import TorchPolicy
from memory.allocators.arena import Arena
from memory.allocators.direct_strategy import DirectStrategy
from memory.allocators.pool_strategy import PoolStrategy
from memory.interface.backend import Backend, Span
from memory.interface.options import Settings
from memory.interface.place import CPU
from memory.interface.records import Usage
from memory.interface.sizes import format_size
from memory.interface.streams import ImmediateStream, Stream
from memory.report.analyse.summary import job_peak
from memory.report.read.history import Failure, History, Mask, Trace
from memory.report.words import heading

_BATCH = 20_000  # births and deaths between two reports of progress
_NO_END = 1 << 62
_OWN_PAGES = -1  # in place of a stream's label
# Of the places whose pool has pages. The others have whole segments.
_PAGE_SIZES = {"cpu": 4 << 10, "shared": 4 << 10, "disk": 2 << 20, "sim": 4 << 10, "cuda": 2 << 20}


class _Phantom(Backend):
    """A device that has a capacity and no memory."""

    kind = "replay"

    def __init__(self, capacity: int, page_size: int) -> None:
        self.capacity, self.pages = capacity, MadeUpPages(capacity, page_size)

    def _page_source(self, cached: bool) -> MadeUpPages:
        return self.pages

    def usage(self, index: int) -> Usage:
        return Usage(self.pages.room, self.capacity)

    def device_count(self) -> int:
        return 1

    def info(self, index: int) -> NoReturn:
        raise self._unsupported("properties")

    def allocate(self, index: int, nbytes: int) -> NoReturn:
        raise self._unsupported("memory")

    def free(self, index: int, handle: None, nbytes: int) -> NoReturn:
        raise self._unsupported("memory")

    def copy(self, dst: Span, src: Span, stream: Stream) -> NoReturn:
        raise self._unsupported("copies")


class _Ours:
    """A block is held for as long as what `allocate` gave."""

    def __init__(self, capacity: int, strategy: str, page_size: int) -> None:
        backend = _Phantom(capacity, page_size if strategy == "pool" else 0)
        self._arena = Arena(CPU, backend, Settings(strategy=strategy))  # the place is only a label
        self._stream_of = functools.cache(lambda label: ImmediateStream(backend, CPU))
        self._take_for = functools.cache(
            lambda label: _native_take(self._arena, self._stream_of(label))
        )

    def allocate(self, nbytes: int, label: int) -> object:
        if block := self._take_for(label)(nbytes, None):
            return block
        arena, stream = self._arena, self._stream_of(label)
        if block := arena.attempt(nbytes, stream):
            return block
        arena.release(seconds=0)
        return arena.attempt(nbytes, stream) or arena.strategy.take_gap(nbytes, stream)

    def free(self, block: Any) -> None:
        return None

    def figures(self) -> tuple[int, int, int]:
        totals = self._arena.ledger.totals()
        return totals["allocated"], totals["reserved"], totals["reserved_peak"]

    def cause(self, nbytes: int) -> str:
        return self._arena.refusal(nbytes, None).cause

    def close(self) -> None:
        self._arena.close()


class _Torchs:
    def __init__(self, capacity: int) -> None:
        self._policy = TorchPolicy(capacity)
        self.free = self._policy.free

    def allocate(self, nbytes: int, label: int) -> object:
        if label == _OWN_PAGES:
            return self._policy.allocate_outside(nbytes)
        return self._policy.allocate(nbytes, label)

    def figures(self) -> tuple[int, int, int]:
        return self._policy.allocated, self._policy.reserved, self._policy.reserved_peak

    def cause(self, nbytes: int) -> str:
        fits = self._policy.allocated + nbytes <= self._policy.capacity
        return "fragmentation" if fits else "device"

    def close(self) -> None:
        return None


def default_strategy(history: History) -> str:
    """What a program on its place runs, unless it asks for another."""
    return "torch" if history.place.partition(":")[0] in ("cuda", "xpu") else "pool"


def replay(
    history: History, capacity: int | None, strategy: str | None, advance: Callable[[int], object]
) -> dict[str, Any]:
    """Plain data, which is also what --json prints. `advance` is told of the moves done."""
    strategy = strategy or default_strategy(history)
    room = _NO_END if capacity is None else capacity
    page_size = _PAGE_SIZES.get(history.place.partition(":")[0], 0)
    allocator = _Torchs(room) if strategy == "torch" else _Ours(room, strategy, page_size)
    sizes, streams = history.sizes, history.streams
    if strategy == "torch":
        streams = np.where(_has_own_pages(history), _OWN_PAGES, streams)
    moves, events = history.moves()
    allocated = history.allocated()
    peak = int(allocated.max())
    if (refusal := _last_refusal(history)) is not None:  # a block that lives for an instant
        at = np.searchsorted(events, refusal.event)
        moves = np.insert(moves, at, [len(sizes), ~len(sizes)])
        sizes, streams = np.append(sizes, refusal.size), np.append(streams, refusal.stream)
        peak = max(peak, int(allocated[refusal.event]) + refusal.size)
    del allocated, events
    held: list[Any] = [None] * len(sizes)
    allocate, free = allocator.allocate, allocator.free

    def first_failure() -> int | None:
        for start in range(0, len(moves), _BATCH):
            batch = moves[start : start + _BATCH]
            blocks = np.maximum(batch, ~batch)
            columns = batch.tolist(), sizes[blocks].tolist(), streams[blocks].tolist()
            for move, nbytes, label in zip(*columns, strict=True):
                if not nbytes:
                    continue
                if move < 0:
                    free(held[~move])
                    held[~move] = None
                    continue
                held[move] = allocate(nbytes, label)
                if held[move] is None:
                    return int(move)
            advance(len(batch))
        return None

    failed = first_failure()
    (now_allocated, now_reserved, peak_reserved), failure = allocator.figures(), None
    if failed is not None:
        if refusal is not None and failed == len(history.sizes):
            event, origin = refusal.event, refusal.origin
        else:
            event, origin = int(history.born[failed]), history.origins[history.origin_of[failed]]
        failure = {
            "event": event if event >= 0 else None,
            "bytes": int(sizes[failed]),
            "allocated": now_allocated,
            "reserved": now_reserved,
            "cause": allocator.cause(int(sizes[failed])),
            "tag": origin.tag,
            "line": origin.line,
        }
    held.clear()
    allocator.close()
    return {
        "place": history.place,
        "pid": history.pid,
        "process": history.name,
        "strategy": strategy,
        "capacity": capacity,
        "fits": failure is None,
        "peak_allocated": peak,
        "peak_reserved": peak_reserved,
        "recorded_peak_reserved": int(history.reserved.max()),
        "recorded_failures": len(history.failures),
        "dropped_events": history.dropped,
        "failure": failure,
    }


def _has_own_pages(history: History) -> Mask:
    """The blocks of Buffers that commit pages, which are in no cache of torch's.

    A trace does not mark those. But only they change their size at one instant, by a free and an
    allocation at one address, with just the difference in pages between the two.
    """
    changes = np.flatnonzero(history.reserved_at >= 0)
    events, sizes, addresses = history.reserved_at[changes], history.sizes, history.addresses
    pairs = []
    for moments, offset in ((history.died, -1), (history.born, 1)):
        near = np.flatnonzero(np.isin(moments, events + offset))
        found = np.full(len(events), -1)
        found[np.searchsorted(events, moments[near] - offset)] = near
        pairs.append(found)
    both = (pairs[0] >= 0) & (pairs[1] >= 0)
    old, new, changes = pairs[0][both], pairs[1][both], changes[both]
    pages = history.reserved[changes] - history.reserved[changes - 1]
    is_difference = abs(sizes[new] - sizes[old] - pages) < _PAGE_SIZES["cuda"]
    return np.isin(addresses, addresses[new[is_difference & (addresses[old] == addresses[new])]])


def _native_take(arena: Arena, stream: Stream) -> Callable[[int, None], Allocation | None]:
    """The first try for a block, with no Python around it."""
    strategy = cast(PoolStrategy | DirectStrategy, arena.strategy)
    pool = strategy.pools.get(stream)
    return pool.take_or_grow if isinstance(strategy, DirectStrategy) else pool.take


def _last_refusal(history: History) -> Failure | None:
    """The request that ended the run, if no allocation came after it."""
    if history.failures and history.failures[-1].event > history.born.max(initial=-1):
        return history.failures[-1]
    return None


def job_excess(trace: Trace, capacity: int | None) -> int | None:
    """The job's peak, if that is over the capacity. It has more than the blocks of one process."""
    peak = job_peak(trace)
    return peak.used if peak and capacity is not None and peak.used > capacity else None


def describe_excess(used: int, capacity: int) -> str:
    return (
        f"The job does not fit in {format_size(capacity)}: it used {format_size(used)}, with all "
        "its processes, Python's objects and overwritten weights. To ask about the blocks of one "
        "place alone, give --place."
    )


def describe(result: dict[str, Any]) -> list[str]:
    peak, failure = result["peak_allocated"], result["failure"]
    room = "" if result["capacity"] is None else f" in {format_size(result['capacity'])}"
    verdict = (
        "does not fit" if failure else "fits" if result["fits"] else "its blocks alone would fit"
    )
    lines = [
        f"{heading(result)}: {verdict}{room} with the strategy {result['strategy']}.",
        f"Peak allocated: {format_size(peak)} ({peak:,} bytes).",
    ]
    if failure:
        when = (
            "before recording began" if failure["event"] is None else f"at event {failure['event']}"
        )
        cause = "capacity" if failure["cause"] == "device" else failure["cause"]
        lines.append(
            f"It fails {when}, asking for {format_size(failure['bytes'])} with "
            f"{format_size(failure['allocated'])} allocated and "
            f"{format_size(failure['reserved'])} reserved. Cause: {cause}."
        )
        lines.append(f"Asked for at {failure['line']}, {failure['tag']}.")
    else:
        for name, key in (
            ("Peak reserved", "peak_reserved"),
            ("As recorded", "recorded_peak_reserved"),
        ):
            ratio = f", {result[key] / peak:.3f} x the peak" if peak else ""
            lines.append(f"{name}: {format_size(result[key])} ({result[key]:,} bytes){ratio}.")
    if result["recorded_failures"]:
        lines.append(
            "The recorded run ran out of memory, so it may have stopped short of its peak."
        )
    if result["dropped_events"]:
        lines.append(
            f"The oldest {result['dropped_events']:,} events were dropped, and not replayed."
        )
    return lines
