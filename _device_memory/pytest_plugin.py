"""Two markers and a fixture. Every pytest loads this, so it imports nothing until one is used."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from _device_memory import ROOT

_MARKERS = {
    "no_memory_leaks": "(allow=0): what the test allocates must be freed when it returns",
    "memory_limit": "(size, place='cpu'): the test may allocate this much at once, and no more",
}


def _checks(user: str) -> Any:
    spec = importlib.util.find_spec("memory")
    if spec is not None and Path(spec.origin or "").resolve() != Path(ROOT, "memory/__init__.py"):
        pytest.fail(
            f"{user} needs the package `memory` of device-memory, and {spec.origin} has that name",
            pytrace=False,
        )
    return importlib.import_module("memory.testing.plugin")


def pytest_configure(config: pytest.Config) -> None:
    for name, text in _MARKERS.items():
        config.addinivalue_line("markers", name + text)


@pytest.fixture
def sim_devices(request: pytest.FixtureRequest) -> Iterator[list[object]]:
    """A fresh library with two simulated devices. Parametrize it indirectly for others."""
    yield from _checks("sim_devices").sim_devices(getattr(request, "param", 2))


def _run_test(item: pytest.Item) -> Generator[None, object, object]:
    with contextlib.ExitStack() as stack:
        for name in _MARKERS:
            if marker := item.get_closest_marker(name):
                stack.enter_context(_checks(name).marked(item, marker))
        return (yield)


with contextlib.suppress(TypeError):  # a pluggy before 1.2 must still start, without the markers
    pytest_runtest_call = pytest.hookimpl(wrapper=True)(_run_test)
