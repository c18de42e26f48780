"""python -m memory report and replay, and the files that they read."""

import json
import os
import pickle
import sys

import pytest
from helpers import GiB, MiB, allocated

import memory
from memory.cli import main


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.pickle"


@pytest.fixture
def command(capsys, path):
    def run(name, *options, snapshot=None, status=0):
        if snapshot is not None:
            path.write_bytes(snapshot if isinstance(snapshot, bytes) else pickle.dumps(snapshot))
        assert main([name, str(path), *map(str, options)]) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if "--json" in options else out

    return run


def event(action, addr, size, stream=0):
    return {"action": action, "addr": addr, "size": size, "stream": stream, "frames": []}


def segment(address, *blocks, device=0):
    """A block is its size, negated if it is free."""
    return {
        "device": device,
        "address": address,
        "total_size": sum(map(abs, blocks)),
        "stream": 0,
        "blocks": [
            {"size": abs(size), "state": "active_allocated" if size > 0 else "inactive"}
            for size in blocks
        ],
    }


def test_the_report_names_the_peaks_holders_the_leaks_and_the_gaps(cpu, command, path):
    earlier = memory.alloc(cpu, 4 * MiB, tag="weights")
    with memory.record(stacks=True) as trace:
        scratch, line = memory.alloc(cpu, 6 * MiB, tag="scratch"), sys._getframe().f_lineno
        small = [memory.alloc(cpu, 1024) for _ in range(3)]
        del earlier, scratch, small[1]
    trace.save(path)
    (report,) = command("report", "--json")
    peak, left, end = report["peak"], report["never_freed"], report["fragmentation"]
    assert (peak["bytes"], report["allocated_before"]) == (10 * MiB + 3072, 4 * MiB)
    assert [(row["name"], row["bytes"]) for row in peak["by_tag"]] == [
        ("scratch", 6 * MiB),
        ("weights", 4 * MiB),
        ("(no tag)", 3072),
    ]
    assert peak["by_line"][0]["name"].startswith(f"{os.path.relpath(__file__)}:{line} in")
    assert (left["bytes"], left["blocks"]) == (allocated(), 2)
    assert (end["idle"], end["stranded"], end["gaps"]) == (12 * MiB, 2 * MiB - 2048, 2)
    assert "Peak: 10.00 MiB (10,488,832 bytes) in 5 blocks" in command("report")


def test_a_ring_that_dropped_events_is_mentioned_and_the_end_is_still_right(cpu, command, path):
    with memory.record(max_events=3) as trace:
        held = [memory.alloc(cpu, 100) for _ in range(10)]
    trace.save(path)
    assert command("report", "--json")[0]["peak"]["bytes"] == 100 * len(held)
    assert "dropped the oldest 8 events" in command("report")
    assert "oldest 8 events were dropped" in command("replay")


def test_names_stay_text_in_the_terminal(command):
    tag, file = "</svg><script>[bold]$x^$", "<img src=x>\x1b[2J.py"
    frames = [{"filename": file, "line": 1, "name": "f"}]
    events = [event("alloc", 0, MiB) | {"user_metadata": tag}, event("alloc", MiB, MiB)]
    snapshot = {"segments": [], "device_traces": [[each | {"frames": frames} for each in events]]}
    text = command("report", snapshot=snapshot)
    assert tag in text
    assert "<img src=x>\\x1b[2J.py" in text


def test_the_page_never_replaces_the_trace(command, path):
    assert "overwrite" in command("report", "--html", path, snapshot={"segments": []}, status=2)
    assert pickle.loads(path.read_bytes()) == {"segments": []}


def test_blocks_from_before_the_recording_count(command):
    """Of the two, one is freed in the trace and one outlives it."""
    events = [event("alloc", 50 * GiB, 10 * GiB), event("free_completed", 0, 20 * GiB)]
    segments = [segment(0, -20 * GiB, 30 * GiB, 10 * GiB)]
    snapshot = {"segments": segments, "device_traces": [events]}
    assert command("report", "--json", snapshot=snapshot)[0]["peak"]["bytes"] == 60 * GiB
    (fits,) = command("replay", "--json", "--capacity", "60GiB")
    assert (fits["fits"], fits["peak_allocated"], fits["peak_reserved"]) == (True, *[60 * GiB] * 2)
    (fails,) = command("replay", "--json", "--capacity", "59GiB", status=1)
    assert (fails["failure"]["event"], fails["failure"]["bytes"]) == (0, 10 * GiB)
    assert "before recording began" in command("replay", "--capacity", "1GiB", status=1)


def test_replay_tells_fragmentation_from_capacity(command):
    events = [event("alloc", n, MiB // 8) for n in range(32)]
    events += [event("free_completed", n, MiB // 8) for n in range(0, 32, 2)]
    snapshot = {"segments": [], "device_traces": [[*events, event("alloc", 99, MiB)]]}
    text = command("replay", "--capacity", "4MiB", snapshot=snapshot, status=1)
    assert "fails at event 48" in text
    assert "Cause: fragmentation" in text
    assert "fits in 4.00 MiB" in command("replay", "--capacity", "4MiB", "--strategy", "direct")


def test_a_cuda_snapshot_is_replayed_as_torch_runs_it_unless_told_otherwise(command):
    events = []
    for size in (1, 2, 3):  # a free segment is of no use to a larger request
        events += [event("alloc", size, size * GiB), event("free_completed", size, size * GiB)]
    snapshot = {"segments": [], "device_traces": [[*events, event("alloc", 9, 2 * MiB)]]}
    (torchs,) = command("replay", "--json", snapshot=snapshot)
    (ours,) = command("replay", "--json", "--strategy", "pool")
    assert (torchs["strategy"], torchs["peak_reserved"]) == ("torch", 6 * GiB)
    assert ours["peak_reserved"] == 3 * GiB
    assert "fits in 3.00 GiB" in command("replay", "--capacity", "3GiB")  # by emptying its cache


@pytest.mark.parametrize("strategy", ["torch", "pool"])
def test_growth_in_place_is_replayed_as_such_also_when_it_was_refused(sim, command, path, strategy):
    memory.set_limit(sim, 250 * MiB)
    with memory.record() as trace:
        cache = memory.Buffer(sim, max_nbytes=GiB)
        for size in range(10, 201, 10):
            cache.resize(size * MiB - 100)
            cache.resize(size * MiB)
        with pytest.raises(memory.OutOfMemoryError):
            cache.resize(300 * MiB)
    trace.save(path)
    (result,) = command("replay", "--json", "--place", "sim:0", "--strategy", strategy)
    assert result["peak_allocated"] == result["peak_reserved"] == 300 * MiB


def test_replay_reserves_what_the_device_did(sim, command, path):
    with memory.record() as trace:
        held = {}
        for n in range(300):
            held[n * 7 % 23] = memory.alloc(sim, n * 104_729 % (3 * MiB) + 1)
    trace.save(path)
    (result,) = command("replay", "--json", "--place", "sim:0")
    assert result["peak_reserved"] == memory.stat_peak("reserved", sim)
    assert "its places are sim:0" in command("replay", "--place", "cuda:0", status=2)


OLD = segment(0, 512, -512)
OLD["blocks"][0]["history"] = [{"addr": 0, "real_size": 300, "frames": []}]


@pytest.mark.parametrize(
    ("snapshot", "peaks"),
    [
        ([segment(0, 512, -512)], {"cuda:0": 512}),
        ({"segments": [OLD], "device_traces": [[event("free", 512, 20)]]}, {"cuda:0": 320}),
        (
            {"segments": [segment(0, 7, device=2)], "device_traces": [[event("alloc", 0, 5)], []]},
            {"cuda:0": 5, "cuda:2": 7},
        ),
        ({"segments": [], "device_traces": [[], []]}, {}),
    ],
    ids=["segments alone", "torch 2.0", "several devices", "empty"],
)
def test_snapshots_of_every_shape_open(command, tmp_path, snapshot, peaks):
    reports = command("report", "--json", "--html", tmp_path / "page.html", snapshot=snapshot)
    assert {each["place"]: each["peak"]["bytes"] for each in reports} == peaks
    assert {each["place"]: each["peak_allocated"] for each in command("replay", "--json")} == peaks


@pytest.mark.parametrize("name", ["report", "replay"])
@pytest.mark.parametrize(
    ("snapshot", "cause"),
    [
        (b"", "empty"),
        (b"hello", "not a pickle"),
        (pickle.dumps({"segments": [OLD]})[:-20], "damaged"),
        ({"weights": 1}, "no 'segments'"),
        ({"segments": [{"address": 0}]}, "'total_size' is missing"),
        ({"segments": [], "device_traces": [[event("alloc", 0, -5)]]}, "event 0 of cuda:0"),
        ({"segments": [], "device_memory": {"version": 2}}, "format 2.*format 1"),
        (bytes(2000), "limit of 1.00 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line(command, name, snapshot, cause):
    message = command(name, "--max-size", "1KiB", snapshot=snapshot, status=2)
    pytest.LineMatcher(message.splitlines()).re_match_lines([f".*trace.pickle: .*{cause}"])
    assert message.count("\n") == 1


def test_a_pickle_runs_nothing(command, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert "plain data only" in command("report", snapshot=[MakesFolder()], status=2)
    assert not (tmp_path / "made").exists()


def test_the_request_that_ended_a_run_is_replayed_and_one_that_it_survived_is_not(command):
    events = [event("alloc", 0, MiB), event("oom", 0, GiB), event("free_completed", 0, MiB)]
    snapshot = {"segments": [], "device_traces": [events]}
    (result,) = command("replay", "--json", "--capacity", "1GiB", snapshot=snapshot, status=1)
    assert (result["failure"]["event"], result["peak_allocated"]) == (1, GiB + MiB)
    events.append(event("alloc", 0, MiB))
    assert "may have stopped short" in command("replay", "--capacity", "1GiB", snapshot=snapshot)
