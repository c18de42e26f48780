import pickle
import sys

import numpy as np
import pytest
import torch
from helpers import MiB, child, reserved
from torch.cuda import _memory_viz

import device_contexts
import memory


def events(trace, place="cpu"):
    snapshot = trace.snapshot()
    return snapshot["device_traces"][snapshot["device_memory"]["places"].index(str(place))]


def test_allocations_frees_and_segments_are_recorded(place):
    with memory.record() as trace:
        with memory.alloc(place, 1000, tag="kv") as block:
            address = block.ptr
        memory.release()
    memory.alloc(place, 1)
    recorded = events(trace, place)
    actions = ["segment_alloc", "alloc", "free_requested", "free_completed", "segment_free"]
    assert [event["action"] for event in recorded] == actions
    assert {(e["addr"], e["size"], *e["tags"]) for e in recorded[1:4]} == {(address, 1000, "kv")}


def test_a_deferred_free_completes_after_its_stream(sim):
    stream = device_contexts.get(sim).new_stream()
    with memory.record() as trace:
        stream.pause()
        memory.copy(memory.alloc(sim, 1), b"x", stream=stream)
        assert events(trace, sim)[-1]["action"] == "free_requested"
        stream.resume()
        stream.synchronize()
        assert events(trace, sim)[-1]["action"] == "free_completed"


@pytest.mark.parametrize(
    "make", [lambda: memory.alloc("cpu", 80), lambda: torch.empty(20), lambda: np.empty(10)]
)
def test_stacks_name_the_callers_lines(cpu, make):
    with memory.install(), memory.record(stacks=True) as trace:
        _, line = make(), sys._getframe().f_lineno
    (event,) = [event for event in events(trace) if event["action"] == "alloc"]
    inner, outer = event["frames"][:2]
    assert (event["size"], inner["name"], inner["filename"]) == (80, "<lambda>", __file__)
    assert outer["line"] == line


def test_the_ring_keeps_the_newest_and_says_so(cpu):
    memory.alloc(cpu, 1)
    with memory.record(max_events=4) as short, memory.record() as long:
        held = [memory.alloc(cpu, n) for n in range(1, 11)]
    assert [event["size"] for event in events(short)] == [7, 8, 9, 10]
    assert (short.dropped, long.dropped, len(events(long))) == (6, 0, len(held))


def test_torchs_viewer_opens_a_file_saved_while_recording(sim, tmp_path):
    earlier = memory.alloc("cpu", 3 * MiB)
    with memory.record(stacks=True) as trace:
        held = [memory.alloc(place, n) for place in ("cpu", sim) for n in (10, 5 * MiB, 70_000)]
        del held[1], earlier
        with pytest.raises(memory.OutOfMemoryError):
            memory.alloc(sim, 1 << 40)
        trace.save(tmp_path / "trace.pickle")
    data = (tmp_path / "trace.pickle").read_bytes()
    snapshot = pickle.loads(data)
    assert data[:2] == b"\x80\x04"
    assert f"total_reserved: {_memory_viz.Bytes(reserved() + reserved(sim))}" in _memory_viz.segsum(
        snapshot
    )
    assert "5.0MiB" in _memory_viz.trace(snapshot)


def test_a_snapshot_is_the_present_state(place):
    held = [memory.alloc(place, n) for n in (10, 3 * MiB, 500)]
    del held[0]
    segments = memory.snapshot()["segments"]
    blocks = [block for segment in segments for block in segment["blocks"]]
    live = {(b["address"], b["requested_size"]) for b in blocks if b["state"] == "active_allocated"}
    assert live == {(block.ptr, block.nbytes) for block in held}
    assert sum(block["size"] for block in blocks) == reserved(place)


def test_a_failed_save_keeps_the_old_file(cpu, tmp_path, monkeypatch):
    def disk_full(snapshot, file, protocol):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (path := tmp_path / "trace.pickle").write_bytes(b"old")
    monkeypatch.setattr(pickle, "dump", disk_full)
    with memory.record() as trace, pytest.raises(OSError, match=r"No space.*trace\.pickle"):
        trace.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_recording_beside_operators_and_an_allocating_callback_does_not_deadlock():
    code = """
        import pytest, torch, memory
        from helpers import together
        memory.init(), memory.install()

        def operators():
            x = torch.rand(64, 64, requires_grad=True)
            for _ in range(300):
                (x @ x).sin().sum().backward()

        def blocks():
            for _ in range(3000):
                memory.alloc("cpu", 100).on_free(lambda: torch.ones(5))
            with pytest.raises(MemoryError):
                memory.alloc("cpu", 1 << 60)

        memory.add_reclaimer(lambda place, nbytes: torch.ones(5))
        with memory.record(stacks=True, max_events=500) as trace:
            results = together(operators, blocks, lambda: [trace.snapshot() for _ in range(20)])
        print(results[:2], len(results[2]), trace.dropped > 0)
    """
    assert child(code) == "[None, None] 20 True"


def test_a_recording_stops_also_if_its_last_snapshot_fails(cpu, monkeypatch):
    from memory.recording import labelling, traces

    def fail(*args):
        raise MemoryError

    monkeypatch.setattr(traces, "Capture", fail)
    with pytest.raises(MemoryError), memory.record(stacks=True, max_events=1) as trace:
        ring = trace._ring
    memory.alloc(cpu, 1), memory.alloc(cpu, 1)
    assert (ring.dropped, labelling._State.census) == (0, None)
