"""What the pool keeps, what it gives back, and how it lives in a process."""

import itertools
import os
import sys
import time

import psutil
import pytest
import torch
from helpers import KiB, MiB, child, eventually, python, reserved, unsanitized

import memory
from memory.testing import inject_failure

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_the_smallest_hole_that_fits_is_used(cpu):
    blocks = [memory.alloc(cpu, n) for n in (4096, 64, 1024, 64, 2048, 64)]
    holes = [block.ptr for block in blocks[::2]]
    del blocks[::2]
    assert [memory.alloc(cpu, n).ptr for n in (4000, 1000, 1025)] == holes


@unsanitized
@pytest.mark.parametrize("name", ["cpu", "pinned", "sim"])
def test_growing_temporaries_do_not_pile_up(sim, name):
    kept, start = [], psutil.Process().memory_info().rss
    for step in range(1, 41):
        temporary = memory.alloc(name, 3 * step * MiB + 1)
        temporary.tensor(torch.uint8).fill_(1)
        kept.append(memory.alloc(name, 4096))
        del temporary
    assert memory.stat_peak("reserved", name) <= 1.25 * memory.stat_peak("allocated", name)
    memory.release(name)
    assert reserved(name) <= (200 * KiB if name == "cpu" else 2 * MiB)
    assert psutil.Process().memory_info().rss < start + 30 * MiB


@linux
@unsanitized
def test_growth_moves_idle_pages_and_does_not_fault_new_ones(cpu):
    memory.alloc(cpu, 128 * MiB).free()  # a size that has never been freed gets fresh pages
    memory.release()
    blocks = [memory.alloc(cpu, 32 * MiB).tensor(torch.uint8).fill_(7) for _ in range(8)]
    del blocks[::2]  # no hole fits the next request
    large = memory.alloc(cpu, 128 * MiB).tensor(torch.uint8)
    assert (large[::4096] == 7).float().mean() > 0.85
    assert memory.stat_peak("reserved", cpu) <= 272 * MiB


@pytest.mark.parametrize("nbytes", [16 * KiB, MiB, 32 * MiB])
def test_equal_blocks_start_on_different_cache_sets_at_an_even_stride(cpu, nbytes):
    starts = [block.ptr for block in [memory.alloc(cpu, nbytes) for _ in range(7)]]
    assert len({start % 4096 for start in starts}) == 7
    assert len({high - low for low, high in itertools.pairwise(starts)}) == 1


def test_a_fit_among_many_near_misses_is_found_before_a_refusal(whole_segments):
    memory.init(sim_devices=[{"capacity": "2MiB"}])
    fit = memory.alloc("sim", 65 * KiB)
    blocks = [memory.alloc("sim", nbytes) for nbytes in (512, 64 * KiB) * 30 + (512,)]
    ptr = fit.ptr
    del fit, blocks[1::2]
    assert memory.alloc("sim", 65 * KiB).ptr == ptr


def test_a_small_block_does_not_pin_a_far_larger_segment(sim):
    memory.alloc(sim, 200 * MiB)
    _kept = memory.alloc(sim, 3 * MiB)
    memory.alloc(sim, 210 * MiB)
    assert memory.stat_peak("reserved", sim) == 214 * MiB


@pytest.mark.parametrize("sizes", [(100, 20 * MiB), (40 * MiB, 400 * MiB), (3 * MiB,) * 9])
def test_a_repeating_pattern_stops_taking_segments(sim, sizes):
    def repeat():
        with inject_failure("allocate", times=10**6) as refused:
            [memory.alloc(sim, nbytes).nbytes for nbytes in sizes]
        return refused.fired

    for nbytes in sizes * 3:
        memory.alloc(sim, nbytes)
    assert repeat() == 0


def test_pinned_memory_is_not_rounded_to_a_power_of_two(sim):
    memory.alloc("pinned", 64 * MiB + 1)
    assert list(memory.get_backend(sim).pinned.values()) == [66 * MiB]
    assert memory.release("pinned") == 66 * MiB
    assert memory.get_backend(sim).pinned == {}


def test_ranges_are_unpinned_once_and_while_still_mapped(sim, monkeypatch):
    backend, seen = memory.get_backend(sim), []
    unpin = backend.unpin

    def watched(address, nbytes):
        seen.append(memory.Span(memory.Place("cpu"), None, 0, address, 1).memory()[0])
        unpin(address, nbytes)

    monkeypatch.setattr(backend, "unpin", watched)
    for mark in (1, 2):
        memory.copy(memory.alloc("pinned", 4 * MiB), bytes([mark]))
        memory.release("pinned")
        with inject_failure("pin"), pytest.raises(memory.BackendError, match="pin"):
            memory.alloc("pinned", 4 * MiB)
    assert (seen, backend.pinned, reserved("pinned")) == ([1, 2], {}, 0)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_pinned_says_when_it_is_ordinary_memory(cpu):
    info = memory.device_info("pinned")
    assert not info.page_locked
    assert "Ordinary host memory" in info.name
    memory.init(sim_devices=1)
    assert memory.device_info("pinned").page_locked


def test_idle_memory_goes_back_beside_a_busy_block_and_the_thread_ends():
    threads = psutil.Process().num_threads()
    memory.init(idle_seconds=0.2)
    memory.alloc("cpu", 4 * MiB)
    assert psutil.Process().num_threads() <= threads
    memory.alloc("cpu", 200 * MiB)
    assert eventually(lambda: memory.alloc("cpu", MiB) and reserved() < 8 * MiB)
    assert eventually(lambda: psutil.Process().num_threads() <= threads)


@pytest.mark.parametrize(("seconds", "stays"), [(None, True), (60, True), (0.1, False)])
def test_memory_stays_cached_until_it_is_idle(seconds, stays):
    memory.init(idle_seconds=seconds)
    memory.alloc("cpu", 64 * MiB)
    assert eventually(lambda: reserved() < 64 * MiB, 1 if stays else 30) != stays


def test_a_cache_that_is_in_use_outlasts_the_idle_time():
    memory.init(idle_seconds=1)
    with memory.record() as trace:
        for _ in range(150):
            memory.alloc("cpu", 64 * MiB)
            time.sleep(0.01)
    actions = [event["action"] for event in trace.snapshot()["device_traces"][0]]
    assert [action for action in actions if "segment" in action] == ["segment_alloc"]


@linux
@unsanitized
def test_it_works_under_an_address_space_limit():
    assert (
        child("""
        import resource, psutil, memory
        room = psutil.Process().memory_info().vms + (300 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        memory.init()
        for size in (100, 150, 200, 250):
            memory.copy(memory.alloc("cpu", size << 20), b"x", dst_offset=(size << 20) - 1)
        try:
            memory.alloc("cpu", 400 << 20)
        except memory.OutOfMemoryError as error:
            print(error.cause)
        memory.alloc("cpu", 200 << 20)
        kept = memory.alloc("cpu", 2 << 20)  # in that segment, whose other addresses must go
        memory.alloc("cpu", 250 << 20)
    """)
        == "device"
    )


def test_fork_beside_allocating_threads():
    assert (
        child(
            """
        import os, threading, memory
        from helpers import allocated, filled, read
        memory.init(sim_devices=1)
        kept, stop = filled("cpu", b"parent"), threading.Event()
        filled("pinned", b"loads torch, once")
        def churn(place):
            while not stop.is_set():
                memory.copy(memory.alloc(place, 9 << 20), b"x")
        threads = [threading.Thread(target=churn, args=(p,)) for p in ("cpu", "sim")]
        [thread.start() for thread in threads]
        for _ in range(30):
            if not (pid := os.fork()):
                memory.copy(kept, b"child!")
                fine = all(read(filled(p, b"new")) == b"new" for p in ("cpu", "pinned", "sim"))
                kept.free()
                memory.release()
                os._exit(0 if fine else 1)
            assert os.waitpid(pid, 0)[1] == 0
        stop.set()
        [thread.join() for thread in threads]
        assert (read(kept), allocated()) == (b"parent", 6)
        print("ok")
    """,
            env={"PYTHONWARNINGS": "ignore"},
        )
        == "ok"
    )


@unsanitized
def test_a_forked_child_has_none_of_the_idle_cache():
    assert (
        child("""
        import os, psutil, memory
        memory.init()
        memory.copy(memory.alloc("cpu", 200 << 20), bytes(200 << 20))
        if not (pid := os.fork()):
            stats = memory.stats("cpu")
            print(stats.reserved, stats.rss < 100 << 20, end=" ", flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
        print(psutil.Process().num_threads())
    """)
        == "0 True 1"
    )


@pytest.mark.parametrize("name", ["cpu", "sim"])
def test_cycles_under_an_eager_collector_and_interrupts(name):
    assert (
        child(f"""
        import gc, signal, memory, device_contexts
        from helpers import allocated, read
        memory.init(sim_devices=1)
        stream, kept = device_contexts.get("sim").new_stream(), []
        gc.set_threshold(1, 1, 1)
        gc.freeze()
        for i in range(300):
            cycle = [memory.Buffer("{name}", 100 + i)]
            cycle.append(cycle)
            memory.copy(cycle[0], bytes([i % 256]) * (100 + i))
            memory.record_stream(cycle[0], stream)
            if i % 10 == 0:
                kept.append((cycle[0], i))
        del cycle
        gc.set_threshold(700)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0005)
                while True:
                    memory.alloc("{name}", 5000).view(10)
            except KeyboardInterrupt:
                pass
        gc.collect()
        assert all(read(buffer) == bytes([i % 256]) * (100 + i) for buffer, i in kept)
        assert allocated("{name}") == sum(buffer.nbytes for buffer, _ in kept)
        print("ok")
    """)
        == "ok"
    )


def test_exit_with_blocks_everywhere():
    code = """
import atexit, sys, threading, time, numpy, torch, memory, device_contexts
memory.init(sim_devices=1)
memory.install()
held = [memory.alloc(p, 9 << 20) for p in ("cpu", "pinned", "sim")] + [torch.ones(9), numpy.ones(9)]
held += [held, held[1].tensor(torch.uint8)]
stream = device_contexts.get("sim").new_stream()
stream.pause()
memory.copy(held[2], bytes(100), stream=stream)
def busy():
    while True:
        memory.copy(memory.alloc("sim", 1 << 20), memory.alloc("cpu", 1 << 20))
        memory.alloc("cpu", 20 << 20), numpy.empty(1000)
threading.Thread(target=busy, daemon=True).start()
atexit.register(lambda: print(memory.alloc("cpu", 5).nbytes))
memory.record(stacks=True).__enter__()
time.sleep(0.1)
sys.exit(3)
"""
    result = python("-c", code)
    assert (result.returncode, result.stdout, result.stderr) == (3, f"5{os.linesep}", "")
