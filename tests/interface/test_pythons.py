"""What depends on the version or the build of Python. .ci/other-python runs these on another."""

import dis
import sys
import threading

import pytest
import torch
from helpers import FREE_THREADED, python

import memory
from memory._native.pool import KNOWS_THIS_PYTHON

known = pytest.mark.skipif(not KNOWS_THIS_PYTHON, reason="needs this Python's private layout")
free_threaded = pytest.mark.skipif(not FREE_THREADED, reason="needs a free-threaded Python")

# Its lines go forward by none, a few and thousands, and back; some are too wide for a short entry.
PROGRAM = (
    "def run(make):\n"
    "    make(); make()\n"
    "    make()\n\n"
    "    for _ in range(2):\n"
    "        make(\n"
    "            make(),\n" + "\n" * 5000 + "            make(),\n"
    "        )\n"
    "    try:\n"
    "        raise KeyError\n"
    "    except KeyError:\n"
    "        [" + "0, " * 100 + "make()]\n"
    "    finally:\n"
    "        make()\n"
)


@known
@pytest.mark.parametrize("options", [(), ("-X", "no_debug_ranges")])
def test_a_stack_has_the_line_that_python_gives(options):
    code = f"""
import sys, torch, memory
memory.init()
lines = []
def make(*_):
    lines.append(sys._getframe(1).f_lineno)
    torch.empty(5)
exec({PROGRAM!r})
with memory.install(), memory.record(stacks=True) as trace:
    run(make)
events = [each for each in trace.snapshot()["device_traces"][0] if each["action"] == "alloc"]
assert [each["frames"][1]["line"] for each in events] == lines and len(set(lines)) == 7, lines
"""
    result = python(*options, "-c", code)
    assert result.returncode == 0, result.stderr


@known
def test_threads_that_have_let_go_of_the_interpreter_lock_have_stacks(cpu):
    def work():
        for _ in range(200):
            torch.ones(1000).add(1)

    threads = [threading.Thread(target=work) for _ in range(4)]
    with memory.install(), memory.record(stacks=True) as trace:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    events = trace.snapshot()["device_traces"][0]
    made = [each for each in events if (each["action"], each["size"]) == ("alloc", 4000)]
    last_line = max(line for _, line in dis.findlinestarts(work.__code__) if line)
    assert [each["frames"][0]["line"] for each in made] == [last_line] * 1600


@pytest.mark.skipif(KNOWS_THIS_PYTHON, reason="needs a build with -DDM_KNOWN_PYTHON=0")
def test_an_untested_python_says_that_its_stacks_are_empty(cpu):
    with pytest.warns(RuntimeWarning, match=f"stacks are empty on Python 3.{sys.version_info[1]}"):
        recording = memory.record(stacks=True)
    with recording as trace:
        memory.alloc(cpu, 7)
    events = trace.snapshot()["device_traces"][0]
    assert [each["frames"] for each in events if each["action"] == "alloc"] == [[]]


@free_threaded
@pytest.mark.parametrize("start", ["init()", "MemoryUtils.instance().init(memory.MemoryMethods())"])
def test_init_refuses_to_run_without_the_interpreter_lock(start):
    result = python("-X", "gil=0", "-c", f"import memory; memory.{start}")
    assert "UnsupportedError: device-memory needs the global interpreter lock" in result.stderr


@free_threaded
def test_importing_turns_the_interpreter_lock_on():
    code = "import sys, memory; memory.init(); print(sys._is_gil_enabled())"
    assert python("-E", "-c", code).stdout == "True\n"
