import ctypes
import sys

import pytest
import torch
from helpers import child, read

import memory
from memory.testing import check_backend


@pytest.fixture(params=["cpu", "pinned", "sim:0"])
def place(request):
    memory.init(debug=True, sim_devices=1)
    return request.param


def test_correct_use_sees_patterns_and_raises_nothing(place):
    check_backend(place)
    with memory.alloc(place, 5) as block:
        address = block.ptr
        assert read(block) == b"\xcd" * 5
    assert ctypes.string_at(address, 5) == b"\xdd" * 5
    memory.check()


@pytest.mark.parametrize(
    ("offset", "freed", "what"),
    [(100, False, "past the end"), (-1, False, "before the start"), (7, True, "after free")],
)
def test_a_stray_write_names_where_the_block_was_allocated(place, offset, freed, what, capfd):
    block, line = memory.alloc(place, 100), sys._getframe().f_lineno
    address = block.ptr
    if freed:
        block.free()
        memory.alloc(place, 100)  # must not land on it
    ctypes.memset(address + offset, 0, 1)
    with pytest.raises(memory.CorruptionError, match=f"{what} at offset {offset} of a 100-") as e:
        memory.check()
    assert f"{__file__}:{line} in" in str(e.value)
    assert what in capfd.readouterr().err
    memory.check()


def test_a_tensors_overrun_is_reported_at_its_free(capfd):
    memory.init(debug=True)
    with memory.install():
        tensor = torch.empty(10)
    ctypes.memset(tensor.data_ptr(), 0, 41)
    del tensor
    assert "past the end at offset 40 of a 40-byte block on cpu" in capfd.readouterr().err


def test_faults_that_no_one_asked_about_are_printed_at_exit():
    code = """
        import ctypes, os, memory
        os.dup2(1, 2)
        memory.init()
        ctypes.memset(memory.alloc("cpu", 8).ptr, 0, 1)
    """
    assert "write after free" in child(code, env={"DEVICE_MEMORY_DEBUG": "1"})


def test_check_needs_the_option(cpu):
    with pytest.raises(memory.StateError, match="debug=True"):
        memory.check()
