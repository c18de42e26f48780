"""What the markers and the fixture of _device_memory/pytest_plugin.py do."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pytest

import memory
from memory.interface.sizes import Size, format_size, parse_size
from memory.interface.table import utils
from memory.testing._held_by_pytest import let_go


def sim_devices(devices: Any) -> Iterator[list[memory.Place]]:
    before = utils.methods if utils.initialized else None
    utils._fill(None)
    try:
        memory.init(sim_devices=devices)
        yield [place for place in utils.places() if place.kind == "sim"]
    finally:
        memory.shutdown()
        utils._fill(before)
        if before is not None and before.configure is not None:
            before.configure()  # which puts its hooks and tag limits back


@contextlib.contextmanager
def marked(item: pytest.Item, marker: pytest.Mark) -> Iterator[None]:
    check: Any = _limit if marker.name == "memory_limit" else functools.partial(_no_leaks, item)
    with contextlib.ExitStack() as stack:
        if not utils.initialized:
            memory.init()
            stack.callback(memory.shutdown)
        with memory.install(), check(*marker.args, **marker.kwargs):
            yield


@contextlib.contextmanager
def _limit(size: Size, place: str = "cpu") -> Iterator[None]:
    room = parse_size(size, "memory_limit", lambda: memory.usage(place).total)
    methods, before = utils.methods, memory.get_limit(place)
    gc.collect()  # or earlier garbage, once collected, would widen the room
    memory.set_limit(place, memory.stat_current("allocated", place) + room)
    try:
        yield
    finally:
        if methods.set_limit is not None:  # the test may have shut the library down
            methods.set_limit(place, before)


def _live(snapshot: dict[str, Any]) -> Counter[tuple[int, str, str, int]]:
    from memory.recording.origins import OriginTable

    table, places = OriginTable(), snapshot["device_memory"]["places"]

    def line(block: dict[str, Any]) -> str:
        return table.origins[table.of_record(block)].line

    return Counter(
        (block["address"], places[segment["device"]], line(block), block["requested_size"])
        for segment in snapshot["segments"]
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
        and not any(map(_makes_lasting_values, block["frames"]))
    )


def _makes_lasting_values(frame: dict[str, Any]) -> bool:
    """A module's constants and a fixture's value are no leak, though the test asked for them."""
    is_import: bool = frame["filename"].startswith("<frozen importlib")
    return is_import or frame["name"] == "call_fixture_func"


@contextlib.contextmanager
def _no_leaks(item: pytest.Item, allow: Size = 0) -> Iterator[None]:
    allowed = parse_size(allow, "allow")

    def find_leaks() -> Counter[str]:
        gc.collect()
        if utils.initialized:
            memory.release()  # finished copies let go of their ends
        found: Counter[str] = Counter()
        for _, place, line, nbytes in _live(trace.snapshot()) - before:
            found[f"on {place}, allocated at {line}"] += nbytes
        return found

    with memory.record(stacks=True, max_events=1) as trace:  # for the stacks on live blocks
        before = _live(trace.snapshot())
        yield
        if (leaks := find_leaks()).total() > allowed:
            let_go(item)
            leaks = find_leaks()
    if leaks.total() > allowed:
        lines = "".join(f"\n  {format_size(n)} {where}" for where, n in leaks.most_common(10))
        pytest.fail(f"{format_size(leaks.total())} was never freed:{lines}", pytrace=False)
