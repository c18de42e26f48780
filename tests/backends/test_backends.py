"""The Backend interface, and the conformance suite."""

import os
import runpy
from pathlib import Path

import pytest
import torch
from helpers import ROOT, child, filled, python, read

import device_contexts
import memory
from memory.testing import CHECKS, check_backend
from memory.testing._library_checks import CHECKS as LIBRARY_CHECKS

EXAMPLE = ROOT / "examples/opaque_backend.py"
Toy = runpy.run_path(str(EXAMPLE))["ToyBackend"]


@pytest.mark.parametrize("check", CHECKS)
def test_built_in_places_conform(place, check):
    before = memory.stats(place).allocations
    CHECKS[check](place)
    allocates = check in LIBRARY_CHECKS and check != "describes_itself"
    assert (memory.stats(place).allocations > before) == allocates


@pytest.mark.parametrize("strategy", ["pool", "direct"])
def test_memory_without_addresses_conforms(strategy):
    memory.init(sim_devices=1, strategy=strategy)
    memory.register_backend(Toy())
    check_backend("toy")
    assert memory.Place("toy", 0) in device_contexts.places()
    block = filled("toy", b"abc")
    for use in (lambda: block.ptr, lambda: block.tensor(torch.uint8), lambda: memory.usage("toy")):
        with pytest.raises(memory.UnsupportedError, match="toy"):
            use()
    with pytest.raises(BufferError, match="toy:0"):
        memoryview(block.view())


class Silent(Toy):
    def copy(self, dst, src, stream):
        pass


class IgnoresOffsets(Toy):
    def copy(self, dst, src, stream):
        super().copy(dst.part(-dst.offset, dst.nbytes), src, stream)


@pytest.mark.parametrize("broken", [Silent, IgnoresOffsets])
def test_the_suite_catches_a_broken_back_end(cpu, broken, monkeypatch):
    monkeypatch.setattr("memory.testing._driver_checks.PATIENCE_SECONDS", 0.05)
    memory.register_backend(broken)
    with pytest.raises(
        AssertionError, match="never delivered" if broken is Silent else "at_offsets"
    ):
        check_backend("toy")


def test_a_back_end_may_take_over_a_route_and_no_route_is_an_error(sim):
    routes = []

    class Choosy(Toy):
        def can_copy(self, dst, src):
            return not dst.is_host

        def copy(self, dst, src, stream):
            routes.append(str(src.place))

    memory.register_backend(Choosy)
    block = memory.alloc("toy", 3)
    memory.copy(block, filled(sim, b"abc"))
    assert routes == ["sim:0"]
    with pytest.raises(memory.UnsupportedError, match="from toy:0 to cpu"):
        read(block)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"kind": "cuda"}, "'cuda' already"),
        ({"kind": "My-Toy"}, "My-Toy"),
        ({"alignment": 96}, "96"),
    ],
)
def test_bad_registrations_are_refused(fields, text):
    with pytest.raises(memory.InvalidValueError, match=text):
        memory.register_backend(type("Bad", (Toy,), fields))


def test_entry_points_add_back_ends_and_a_broken_one_hides_no_other(tmp_path):
    (folder := tmp_path / "toy-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: toy\nVersion: 1\n")
    points = "[device_memory.backends]\nbad = missing:Backend\ntoy = opaque_backend:ToyBackend\n"
    (folder / "entry_points.txt").write_text(points)
    code = f"""
        import sys, pytest, memory, device_contexts
        sys.path += [{str(tmp_path)!r}, {str(EXAMPLE.parent)!r}]
        memory.init()
        with pytest.warns(RuntimeWarning, match="bad back end.*missing"):
            print(device_contexts.places()[-1], device_contexts.info("toy").vendor)
    """
    assert child(code) == "toy:0 acme"


def test_a_back_ends_own_names_do_not_meet_the_librarys(cpu):
    own = ("commit", "decommit", "reserve", "release", "empty_cache", "is_host", "page_source")
    memory.register_backend(type("Crowded", (Toy,), dict.fromkeys(own)))
    check_backend("toy")
    assert memory.stats("toy").allocations > 0


def test_the_opencl_example_conforms_and_runs_its_kernel():
    if not Path("/etc/OpenCL/vendors").is_dir() and not os.environ.get("TEST_NEEDS_PROGRAMS"):
        pytest.skip("needs an OpenCL driver, such as Debian's pocl-opencl-icd")
    result = python(ROOT / "examples/opencl_backend.py")
    assert result.stdout.endswith("checks, and gives [0.0, 2.5, 5.0, 7.5]\n"), result.stderr
