"""The file that a normal end leaves: a trace for torch's viewer, the journal and a footer."""

import io
import pickle
import pickletools
import struct

import journals as j
import numpy as np
import pytest
from helpers import MiB, child, unsanitized
from journals import Journal, run, user

from memory.recording import viewer_file

# What the unpickler in torch/utils/viz/MemoryViz.js knows.
KNOWN = {
    *("PROTO", "FRAME", "STOP", "MARK", "NONE", "NEWTRUE", "NEWFALSE", "BINFLOAT", "LONG1"),
    *("BININT", "BININT1", "BININT2", "BINUNICODE", "SHORT_BINUNICODE", "MEMOIZE"),
    *("BINGET", "LONG_BINGET", "BINPUT", "LONG_BINPUT", "EMPTY_LIST", "LIST", "APPEND", "APPENDS"),
    *("EMPTY_DICT", "DICT", "SETITEM", "SETITEMS", "EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def finish(path):
    def of(journal, most_events=10**6):
        with journal.save(path).open("rb") as source:
            file = io.BytesIO()
            dropped = viewer_file.write(file, source.fileno(), path.stat().st_size, most_events)
        assert pickle.loads(file.getvalue())["device_memory"]["dropped"] == dropped
        return file.getvalue()

    return of


def test_events_have_the_keys_of_a_recording(finish):
    process = (journal := Journal(tick=1000, version=2)).process()
    process.free(process.alloc(5 << 30, user(1), module="é", tags=("a", "b"), address=2**64 - 64))
    process.step()
    process.event(j.REFUSAL, 77, 300, process.stack(("<frozen runpy>", 1, "f")), stream=2)
    process.event(j.SEGMENT_MAP, 4096, 8192, stack=99)
    journal.process().alloc(1)
    block = {
        "addr": 2**64 - 64,
        "size": 5 << 30,
        "stream": 0,
        "module": "é",
        "frames": [{"filename": "/app/train.py", "line": 1, "name": "main"}],
        "tags": ["a", "b"],
        "user_metadata": "a/b",
    }
    (events,) = pickle.loads(finish(journal))["device_traces"]
    assert [event.pop("time_us") - j.START // 1000 for event in events] == [1, 2, 2, 4, 5]
    assert events == [
        *({"action": name, **block} for name in ("alloc", "free_requested", "free_completed")),
        {"action": "oom", "device_free": 77, "size": 300, "stream": 2, "frames": []},
        {"action": "segment_map", "addr": 4096, "size": 8192, "stream": 0, "frames": []},
    ]
    assert events[0]["frames"] is events[1]["frames"]


@pytest.mark.parametrize("most", [0, 1, 101, 250, 500, 501])
def test_the_newest_events_are_kept_over_all_places(finish, most):
    process = (journal := Journal(chunk=j.PAGE, version=2)).process()
    for size in range(500):
        process.alloc(size, place=["cuda:0", "cpu"][size % 2])
    snapshot = pickle.loads(finish(journal, most))
    dropped = max(500 - most, 0)
    ours = {"version": 1, "places": ["cpu", "cuda:0"], "dropped": dropped}
    assert snapshot["device_memory"] == ours
    sizes = [[event["size"] for event in events] for events in snapshot["device_traces"]]
    assert sizes == [[n for n in range(dropped, 500) if n % 2 == odd] for odd in (1, 0)]


@pytest.mark.parametrize("count", [3, 120_000])
def test_the_segments_are_those_that_the_events_leave(finish, count):
    process = (journal := Journal(version=2)).process()
    start, size = process.top, 128 * (count + 1)
    process.event(j.SEGMENT_ALLOC, start, size + 4096)
    process.event(j.SEGMENT_UNMAP, start + size, 4096)
    process.free(process.alloc(100, user(1)))
    process.events(
        np.full(count, j.ALLOC), start + 128 * np.arange(1, count + 1), 60, process.stack(user(2))
    )
    (segment,) = pickle.loads(finish(journal, 0))["segments"]
    assert (segment["address"], segment["total_size"]) == (start, size)
    assert (segment["requested_size"], len(segment["blocks"]) <= 100_000) == (60 * count, True)
    used = [block for block in segment["blocks"] if block["state"] == "active_allocated"]
    assert {block["frames"][0]["line"] for block in used} == {2}
    assert count > 3 or [block["address"] - start for block in used] == [128, 256, 384]


def test_the_viewer_knows_every_opcode_and_the_journal_follows(finish, path, capsys):
    data = finish(j.every_kind(version=2))
    opcodes = list(pickletools.genops(data))
    assert {opcode.name for opcode, _, _ in opcodes} <= KNOWN
    offset = opcodes[-1][2] + 1
    assert data[offset:] == path.read_bytes() + struct.pack("<Q", offset) + j.MAGIC
    expected = run(capsys, "report", path, "--json")
    path.write_bytes(data)
    assert run(capsys, "report", path, "--json") == expected


@unsanitized
def test_it_needs_little_memory_and_few_imports(path):
    process = (journal := Journal(chunk=MiB, version=2)).process()
    process.events(np.tile([j.ALLOC, j.FREE], 10_000), 1 << 40, 64, process.stack(user(1)))
    *_, events = journal.chunks()
    path.write_bytes(journal.save(path).read_bytes() + 75 * events)
    code = f"""
        import os, sys, numpy, memory
        from helpers import status
        before, modules = status("VmHWM"), set(sys.modules)
        from memory.recording import viewer_file
        journal = os.open({str(path)!r}, os.O_RDONLY)
        with open(os.devnull, "wb") as file:
            left_out = viewer_file.write(file, journal, os.fstat(journal).st_size, 1_500_000)
        heavy = (set(sys.modules) - modules) & {{"rich", "torch", "memory.report.sections"}}
        print(left_out, status("VmHWM") - before < 30 << 20, heavy)
    """
    assert child(code) == "20000 True set()"
