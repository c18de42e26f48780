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
    def of(journal, most_events=10**6, places=("cpu",), segments=()):
        ours = {"version": 1, "places": list(places)}
        snapshot = {"segments": list(segments), "device_traces": [[] for _ in places]}
        with journal.save(path).open("rb") as source:
            file, snapshot["device_memory"] = io.BytesIO(), ours
            dropped = viewer_file.write(file, source.fileno(), snapshot, most_events)
        assert pickle.loads(file.getvalue())["device_memory"]["dropped"] == dropped
        return file.getvalue()

    return of


def test_events_have_the_keys_of_a_recording(finish):
    process = (journal := Journal(tick=1000)).process()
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
    process = (journal := Journal(chunk=j.PAGE)).process()
    for size in range(500):
        process.label(process.alloc(size, place=["cpu", "cuda:0"][size % 2]), "gradients")
    snapshot = pickle.loads(finish(journal, most, places=["cuda:0", "pinned"]))
    dropped = max(500 - most, 0)
    assert snapshot["device_memory"] == {
        "version": 1,
        "places": ["cuda:0", "pinned", "cpu"],
        "dropped": dropped,
    }
    sizes = [[event["size"] for event in events] for events in snapshot["device_traces"]]
    assert sizes == [[n for n in range(dropped, 500) if n % 2 == odd] for odd in (1, None, 0)]


def test_the_viewer_knows_every_opcode_and_the_journal_follows(finish, path, capsys):
    segments = [{"address": n, "segment_pool_id": (0, 0), "blocks": []} for n in range(9000)]
    data = finish(j.every_kind(), segments=segments)
    assert pickle.loads(data)["segments"] == segments
    opcodes = list(pickletools.genops(data))
    assert {opcode.name for opcode, _, _ in opcodes} <= KNOWN
    offset = opcodes[-1][2] + 1
    assert data[offset:] == path.read_bytes() + struct.pack("<Q", offset) + j.MAGIC
    expected = run(capsys, "report", path, "--json")
    path.write_bytes(data)
    assert run(capsys, "report", path, "--json") == expected


@unsanitized
def test_it_needs_little_memory_and_few_imports(path):
    process = (journal := Journal(chunk=MiB)).process()
    actions = np.tile([j.ALLOC, j.FREE], 750_000)
    process.events(actions, 1 << 40, 64, process.stack(user(1)))
    code = f"""
        import os, sys, numpy, memory
        from helpers import status
        before, modules = status("VmHWM"), set(sys.modules)
        from memory.recording import viewer_file
        ours = {{"version": 1, "places": ["cpu"]}}
        snapshot = {{"segments": [], "device_traces": [[]], "device_memory": ours}}
        journal = os.open({str(journal.save(path))!r}, os.O_RDONLY)
        with open(os.devnull, "wb") as file:
            viewer_file.write(file, journal, snapshot, 10**7)
        heavy = (set(sys.modules) - modules) & {{"rich", "torch", "memory.report.sections"}}
        print(status("VmHWM") - before < 30 << 20, heavy)
    """
    assert child(code) == "True set()"
