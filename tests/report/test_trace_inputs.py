"""Files that are hostile, large, packed, piped or of another format."""

import gzip
import json
import pickle
import re
import sys

import journals
import pytest
from helpers import SAMPLES, MiB, python, unsanitized
from journals import run

from memory.report.read import plain_pickle

TRACE = SAMPLES / "trace-1.pickle"
# Runs a command with so many MiB to spare, and prints the MiB by which its peak rose.
CAPPED = """if True:
    import resource, sys, psutil, rich.console, rich.table
    import memory.report.read.reading, memory.report.sections
    from helpers import status
    from memory.cli import main
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + (int(sys.argv[1]) << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    before = status("VmHWM")
    code = main(sys.argv[2:])
    print((status("VmHWM") - before) >> 20)
    sys.exit(code)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.pickle"


def capped(path, spare=200):
    return python("-c", CAPPED, spare, "report", path)


def alloc(address, size=8, **more):
    return {"action": "alloc", "addr": address, "size": size, **more}


def segment(address, *states, size=8):
    blocks = [{"size": size, "state": state} for state in states]
    return {"address": address, "total_size": size * len(blocks), "blocks": blocks}


def ours(version):
    return {"segments": [], "device_memory": {"version": version}}


def doubled(levels):
    value = []
    for _ in range(levels):
        value = [value] * 50
    return value


WIDE = segment(0, *["active_allocated"] * 20_000)
# From Python 3.15 such a memo takes no memory, and the file is merely no trace.
HUGE_MEMO = "more memory than" if sys.version_info < (3, 15) else "not a snapshot"
HOSTILE = {
    "nested tuple as key": (b"\x80\x04})" + b"\x85" * 300_000 + b"Ns.", "unhashable"),
    "shared tuple as key": (b"\x80\x04})" + b"2\x86" * 99 + b"Ns.", "unhashable"),
    "memo's tuple as key": (b"\x80\x04})q\0" + b"0(h\0h\0h\0tq\0" * 99 + b"Ns.", "unhashable"),
    "shared tuple in a set": (b"\x80\x04()" + b"2\x86" * 99 + b"\x91.", "unhashable"),
    "shared segment": ({"segments": [WIDE] * 20_000}, "same list"),
    "shared blocks": ({"segments": [dict(WIDE) for _ in range(20_000)]}, "same list"),
    "shared events": ({"segments": [], "device_traces": [[alloc(0)] * 99_999] * 999}, "same list"),
    "countless places": ({"segments": [{"device": n} for n in range(9999)]}, "the most is 1,024"),
    "huge version": (ours(1 << 10**6), "huge number"),
    "long version": (ours(1 << 2000), "huge number"),
    "shared version": (ours(doubled(30)), "format a list"),
    "shared size": ({"segments": [{"total_size": doubled(30)}]}, "got a list"),
    "huge memo": (b"\x80\x04Nr\xff\xff\xff\x7f.", HUGE_MEMO),
    "huge string": (b"\x80\x04\x8d" + b"\x7f" * 8, "ends too soon"),
}


@unsanitized
@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_pickle_gets_one_line(path, name):
    data, cause = HOSTILE[name]
    path.write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
    result = capped(path)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


@unsanitized
def test_shared_frames_and_tags_are_read_once(path):
    frames = [{"filename": "f" * 10**5, "line": 1, "name": "f"}] * 50_000
    tags = ["t" * 10**5] * 50_000
    events = [alloc(n, frames=frames, tags=tags) for n in range(50_000)]
    path.write_bytes(pickle.dumps({"segments": [], "device_traces": [events]}))
    assert "in 50,000 blocks" in capped(path).stdout


@unsanitized
def test_a_large_snapshot_takes_memory_in_proportion_and_a_cap_is_named(path):
    more = {"stream": 0, "frames": []}
    events = [alloc(2**40 + n % 9, 999, time_us=2**50 + n, **more) for n in range(400_000)]
    path.write_bytes(pickle.dumps({"segments": [], "device_traces": [events]}))
    text = capped(path).stdout
    assert "(8,991 bytes) in 9 blocks" in text
    assert int(text.split()[-1]) * MiB < 300 * len(events)  # their dicts alone would take more
    refusal = capped(path, spare=20).stderr
    assert re.fullmatch(r".*needs more memory than this process's limit of .*iB.*\n", refusal)


def test_events_that_a_long_snapshot_repeats_or_damages_are_read_as_they_are(capsys, path):
    events = [alloc(n) for n in range(2500)]
    path.write_bytes(pickle.dumps({"segments": [], "device_traces": [events + events[:9]]}))
    (cuda,) = run(capsys, "report", path, "--json")
    assert (cuda["events"], cuda["peak"]["blocks"]) == (2509, 2500)
    events[1700]["size"] = None
    path.write_bytes(pickle.dumps({"segments": [], "device_traces": [events]}))
    assert "event 1700 of cuda:0" in run(capsys, "report", path, status=2)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_loads_whatever_the_protocol_and_wherever_a_read_ends(
    path, monkeypatch, protocol
):
    monkeypatch.setattr(plain_pickle, "_BLOCK", 7)
    value = [
        {"a": (0, 0), (1, "b"): 2**70, "é\n" * 300: [1.5, None, True, -1, ()]},
        {"c": 1, "d": 2},
    ]
    path.write_bytes(pickle.dumps(value, protocol))
    with path.open("rb") as file:
        assert plain_pickle.load(file, lambda items: None) == value


def test_gzip_is_unpacked_within_the_size_limit(capsys, path):
    path.write_bytes(packed := gzip.compress(TRACE.read_bytes()))
    assert run(capsys, "report", path, "--json") == run(capsys, "report", TRACE, "--json")
    message = run(capsys, "report", path, "--max-size", len(packed), status=2)
    assert "unpacked, it is over the limit" in message
    path.write_bytes(packed[:-30])
    assert "gzip data is damaged" in run(capsys, "report", path, status=2)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_profilers_json_is_named(capsys, path, pack):
    path.write_bytes(pack(json.dumps({"schemaVersion": 1, "traceEvents": []}, indent=1).encode()))
    assert "a profiler's JSON, which is another format" in run(capsys, "report", path, status=2)


@pytest.mark.parametrize("written", [2**64 - 4096, -4096])
def test_an_xpus_addresses_are_read(capsys, path, written):
    segments = [segment(written, "inactive", "active_allocated")]
    path.write_bytes(pickle.dumps({"segments": segments, "device_traces": [[alloc(written + 8)]]}))
    (report,) = run(capsys, "report", path, "--json")
    assert (report["peak"]["bytes"], report["warnings"]) == (8, [])


@pytest.mark.parametrize(
    ("state", "events", "cause"),
    [
        ("inactive", [alloc(0)], "lack 1 block"),
        ("active_allocated", [alloc(0), alloc(0, action="free_completed")], "hold 1 block"),
        ("inactive", [alloc(0, 99, action="segment_alloc")], "smaller than"),
    ],
)
def test_events_that_contradict_the_segments_give_a_warning(capsys, path, state, events, cause):
    path.write_bytes(pickle.dumps({"segments": [segment(0, state)], "device_traces": [events]}))
    (warning,) = run(capsys, "report", path, "--json")[0]["warnings"]
    assert re.search(f"contradict.*{cause}", warning)
    assert warning in run(capsys, "report", path)
    assert warning in run(capsys, "replay", path)


@pytest.mark.parametrize("kind", ["snapshot", "journal"])
def test_input_may_come_from_a_pipe(capsys, path, kind):
    source = TRACE if kind == "snapshot" else journals.every_kind().save(path)
    through = ["sh", "-c", 'cat "$0" | "$@"', str(source)]
    piped = python("-m", "memory", "report", "/dev/stdin", "--json", through=through)
    assert json.loads(piped.stdout) == run(capsys, "report", source, "--json")


def test_the_command_line_leaves_loading_numpy_to_the_program_that_it_runs():
    code = "import sys, memory.cli, memory.recording.traces; print('numpy' in sys.modules)"
    assert python("-c", code).stdout == "False\n"
