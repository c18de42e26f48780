"""Resident memory: the pool must cost no more of it than malloc would. Each runs in a child."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import child, unsanitized

pytestmark = [unsanitized, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
THP = Path("/sys/kernel/mm/transparent_hugepage/enabled")
on_request = pytest.mark.skipif(
    not THP.exists() or "[madvise]" not in THP.read_text(),
    reason="the system does not give huge pages on request",
)


def run(code, options="", **env):
    """Gives the value of the last line. `rss()` and `peak()` are in MiB above the start."""
    *lines, last = textwrap.dedent(code).strip().splitlines()
    start = f"""
        {"import torch" * ("torch" in code)}
        import gc, time, numpy as np, memory
        from helpers import KiB, MiB, allocated, eventually, mapping_flags, reserved, status
        memory.init({options})
        memory.install(torch={"torch" in code})
        start = status("VmRSS")
        rss, peak = (lambda name=name: (status(name) - start) / MiB for name in ("VmRSS", "VmHWM"))
        ones = lambda nbytes: np.ones(nbytes, np.uint8)
    """
    return eval(child("\n".join([textwrap.dedent(start), *lines, f"print(({last}))"]), env=env))


@on_request
@pytest.mark.parametrize(
    "sparse",
    [
        "torch.empty(256, 2 * MiB, dtype=torch.uint8)[:, 0].fill_(1)",
        "np.asarray(memory.alloc('cpu', 512 * MiB).view())[:: 2 * MiB] = 1",
        "np.asarray(memory.Buffer('cpu', 512 * MiB, max_nbytes=512 * MiB).view())[:: 2 * MiB] = 1",
        "[each.put(0, 1) for each in [np.zeros(MiB, np.uint8) for _ in range(500)]]",
    ],
)
@pytest.mark.parametrize("before", ["", "np.empty(512 * MiB, np.uint8)"], ids=["new", "advised"])
def test_a_barely_written_block_stays_small(before, sparse):
    assert run(f"{before}\n{sparse}\npeak()") < 24


@on_request
@pytest.mark.parametrize(
    ("option", "env", "expected"),
    [
        ("auto", {}, ["", "", "", "hg"]),
        ("auto", {"NUMPY_MADVISE_HUGEPAGE": "0"}, ["", "", "", ""]),
        ("auto", {"THP_MEM_ALLOC_ENABLE": "1"}, ["", "", "hg", "hg"]),
        ("always", {"NUMPY_MADVISE_HUGEPAGE": "0"}, ["hg"] * 4),
        ("never", {"THP_MEM_ALLOC_ENABLE": "1"}, ["nh"] * 4),
    ],
)
def test_who_gets_huge_pages(option, env, expected):
    code = """
        held = memory.alloc("cpu", 8 * MiB), memory.Buffer("cpu", 8 * MiB, max_nbytes=8 * MiB)
        tensor, array = torch.empty(2 * MiB), np.empty(MiB)
        starts = [held[0].ptr, held[1].ptr, tensor.data_ptr(), array.ctypes.data]
        ["".join(mapping_flags(at + 4 * MiB) & {"hg", "nh"}) for at in starts]
    """
    assert run(code, f"huge_pages={option!r}", **env) == expected


@on_request
def test_numpys_switch_is_read_at_each_allocation():
    code = """
        np._core.multiarray._set_madvise_hugepage(False)
        np.zeros((256, 2 * MiB), np.uint8)[:, 0] = 1
        peak()
    """
    assert run(code) < 24


@pytest.mark.parametrize("nbytes", [40_000, 600_000, 3_000_000])
@pytest.mark.parametrize(
    "ask",
    [
        "memory.release()",
        "memory.set_limit('cpu', allocated() + 100)",
        "eventually(lambda: reserved() < 85 * MiB)",
    ],
)
def test_holes_between_live_blocks_go_back(nbytes, ask):
    code = f"""
        kept = [ones({nbytes}) for _ in range({300_000_000 // nbytes})][::4]
        {ask}
        rss(), reserved() / MiB, all(each.all() for each in kept)
    """
    rss, reserved, intact = run(code, f"idle_seconds={0.2 if 'eventually' in ask else None}")
    assert (rss < 100, reserved < 90, intact) == (True, True, True), (rss, reserved)


def test_resident_memory_stays_near_the_limit_though_no_request_fits_a_hole():
    code = """
        kept = []
        for nbytes in (100_000, 300_000, 900_000, 2_700_000):
            kept += [ones(nbytes) for _ in range((195 * MiB - allocated()) // nbytes)][::8]
        peak()
    """
    assert run(code, "limit='200MiB', idle_seconds=None") < 215


@pytest.mark.parametrize("seconds", [None, 60])
def test_the_cache_yields_when_the_process_grows_by_another_route(seconds):
    code = """
        ones(300 * MiB)
        time.sleep(0.3)
        cached, held = reserved() / MiB, []
        for i in range(75):
            held.append(bytes([i]) * (4 * MiB))
            time.sleep(0.005)
        cached >= 300, eventually(lambda: rss() < 340, 5)
    """
    assert run(code, f"idle_seconds={seconds}") == (True, True)


def test_a_cache_in_steady_use_is_left_alone():
    code = """
        import resource
        def step():
            [ones(n * MiB) for n in (3, 40, 1, 25)], [ones(50_000) for _ in range(200)]
            time.sleep(0.02)
        faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        step(), step(), step()
        before = faults()
        for _ in range(30):
            step()
        faults() - before
    """
    assert run(code, NUMPY_MADVISE_HUGEPAGE="0") < 2000  # one step touches 20,000 pages


@pytest.mark.parametrize(("file_cache", "yields"), [(0, True), (500, False)])
def test_the_cache_yields_near_the_containers_limit(tmp_path, file_cache, yields):
    files = {
        "proc/self/cgroup": "0::/job\n",
        "sys/fs/cgroup/job/memory.max": f"{1000 << 20}\n",
        "sys/fs/cgroup/job/memory.current": f"{300 << 20}\n",
        "sys/fs/cgroup/job/memory.stat": f"anon 1\ninactive_file {file_cache << 20}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    code = f"""
        memory.alloc("cpu", 1)._lease().source.start_purger(None, {str(tmp_path)!r})
        ones(100 * MiB)
        time.sleep(0.2)
        cached = reserved() >= 100 * MiB
        open({str(tmp_path / "sys/fs/cgroup/job/memory.current")!r}, "w").write(str(980 * MiB))
        cached, eventually(lambda: reserved() < 30 * MiB, {5 if yields else 0.5})
    """
    assert run(code) == (True, yields)


@pytest.mark.parametrize(
    ("make", "grow"),
    [
        ("ones(MiB)", "held.resize(n, refcheck=False)"),
        (
            "memory.Buffer('cpu', MiB)",
            "held.resize(n); np.asarray(held.view())[n - 20 * MiB :] = 1",
        ),
    ],
    ids=["array", "Buffer"],
)
def test_a_large_block_grows_without_a_second_copy(make, grow):
    code = f"""
        held, blockers, starts = {make}, [], set()
        for n in range(20 * MiB, 401 * MiB, 20 * MiB):
            {grow}
            blockers.append(memory.alloc("cpu", 2 * MiB))  # so that it cannot just extend
        peak(), (memory.stat_peak("allocated", "cpu") - 40 * MiB) // MiB
    """
    peak, allocated = run(code)
    assert (peak < 420, allocated) == (True, 400), peak


@pytest.mark.parametrize("nbytes", [300_000, 2**20, 3_000_000])
@pytest.mark.parametrize("before", ["", "np.empty(900 * MiB, np.uint8)"], ids=["new", "cached"])
def test_a_sparse_array_stays_sparse_when_it_is_resized(before, nbytes):
    code = f"""
        np._core.multiarray._set_madvise_hugepage(False)
        arrays = [np.zeros({nbytes}, np.uint8) for _ in range({200_000_000 // nbytes})]
        {before}
        for each in arrays:
            each[[0, 150_001, -1]] = 1
            each.resize({nbytes} + 4096, refcheck=False)
        peak(), {{tuple(np.flatnonzero(each).tolist()) for each in arrays}}
    """
    peak, written = run(code)
    assert (peak < 40, written) == (True, {(0, 150_001, nbytes - 1)}), peak


def test_resizing_keeps_runs_of_zeros_and_of_data_on_dirty_or_moved_pages():
    code = """
        rng, arrays, wrong = np.random.default_rng(0), [ones(1) for _ in range(6)], 0
        size = lambda: int(2 ** rng.uniform(16, 26.5))
        for step in range(300):
            each = arrays[step % 6]
            for value in (7, 0, 9, 0):
                each[slice(*sorted(rng.integers(each.size + 1, size=2)))] = value
            expected = each.tobytes()
            [ones(size() // 4) for _ in range(3)]
            each.resize(size(), refcheck=False)
            wrong += each[: len(expected)].tobytes() != expected[: each.size]
        wrong
    """
    assert run(code) == 0


@pytest.mark.parametrize("scope", ["memory.measure('cpu')", "memory.tag('t')"])
@pytest.mark.parametrize("nbytes", [8, 24, 200, 1000, 1100])
def test_a_tiny_array_costs_about_what_it_does_under_malloc(scope, nbytes):
    code = f"""
        def cost():
            before = status("VmRSS")
            held = [np.ones({nbytes}, np.uint8) for _ in range(100_000)]
            return status("VmRSS") - before, held
        with {scope}:
            ours = cost()
        memory.uninstall()
        ours[0] / cost()[0]
    """
    assert run(code) < 1.15


def test_zeros_on_cached_pages_do_not_keep_them_resident():
    code = """
        [ones(MiB) for _ in range(300)]
        zeros = [np.zeros(MiB, np.uint8) for _ in range(300)]
        rss(), any(each.any() for each in zeros)
    """
    rss, dirty = run(code)
    assert (rss < 45, dirty) == (True, False), rss


@pytest.mark.parametrize("make", ["np.empty(n, np.uint8)", "memory.alloc('cpu', n)"])
@pytest.mark.parametrize("mebibytes", [40, 600])
def test_a_large_block_of_a_new_size_does_not_keep_cached_pages_resident(make, mebibytes):
    code = f"""
        [ones(10 * MiB) for _ in range(30)]
        caches = [{make} for n in [{mebibytes} * MiB] * {600 // mebibytes}]
        [ones(10 * MiB) for _ in range(30)]
        peak()
    """
    assert run(code, "idle_seconds=None") < 340


def test_a_large_block_near_a_freed_size_takes_no_page_faults():
    code = """
        import resource
        ones(100 * MiB)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        ones(60 * MiB)
        resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    """
    assert run(code, "huge_pages='never'") < 500


def test_all_that_a_million_blocks_took_goes_back():
    code = """
        held = [np.ones(n % 150 + 1) for n in range(1_000_000)]
        del held
        memory.release()
        rss(), reserved()
    """
    rss, reserved = run(code)
    assert (rss < 16, reserved) == (True, 0), rss


def test_what_a_stream_used_goes_with_it():
    code = """
        import device_contexts
        ctx = device_contexts.get()
        for _ in range(3000):
            memory.alloc(ctx.place, 100, stream=ctx.new_stream())
        rss(), reserved(ctx.place)
    """
    rss, reserved = run(code, "sim_devices=1")
    assert (rss < 8, reserved) == (True, 0), rss


@pytest.mark.parametrize("max_events", [100, 1_000_000])
def test_stacks_go_with_their_blocks_and_events(max_events):
    code = f"""
        def left(n): return (right if n % 2 else left)(n // 2) if n else memory.alloc("cpu", 1)
        def right(n): return left(n)
        for each in (left, right):
            each.__code__ = each.__code__.replace(co_filename="x" * 200)
        with memory.record(stacks=True, max_events={max_events}) as trace:
            for n in range(20_000):
                left(n)
        during = rss()
        del trace
        during, rss()
    """
    during, after = run(code)
    assert (during > 50, after < 20) == (max_events > 100, True), (during, after)


DROPS_THE_TARGET = """
#include <sys/syscall.h>
#include <unistd.h>
extern "C" {
int hooked_calls;
void* mremap(void* from, size_t size, size_t new_size, int flags, ...) {
  hooked_calls += (flags & 2) != 0;
  return (void*)syscall(SYS_mremap, from, size, new_size, flags & ~2, 0);
}
}
"""


@unsanitized
def test_growth_keeps_its_data_under_a_hook_that_drops_mremaps_target(tmp_path):
    """As old versions of UCX do."""
    (tmp_path / "hook.cpp").write_text(DROPS_THE_TARGET)
    subprocess.run(
        ["c++", "-shared", "-fPIC", "hook.cpp", "-o", "hook.so"], cwd=tmp_path, check=True
    )
    code = """
        import ctypes, numpy, memory
        memory.init(), memory.install(torch=False)
        array, _above = numpy.arange(2**21), numpy.ones(2**21)
        for size in (2**23, 2**26):
            array.resize(size, refcheck=False)
        assert ctypes.c_int.in_dll(ctypes.CDLL(None), "hooked_calls").value
        print((array[: 2**21] == numpy.arange(2**21)).all(), array[2**21 :].any())
    """
    assert child(code, env={"LD_PRELOAD": str(tmp_path / "hook.so")}) == "True False"


CHURN = """
        import random, resource
        rng, kept = random.Random(0), [None] * 800
        def churn(steps):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            for step in range(steps):
                make = np.empty if step % 2 else np.zeros
                kept[rng.randrange(800)] = array = make(int(2 ** rng.uniform(4, 22)), np.uint8)
                array[::4096] = 1
            return (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) * 4 * KiB / MiB
        churn(15_000)
"""


def test_steady_churn_of_mixed_sizes_stops_faulting_pages_in():
    """Its steps write 4.8 GiB."""
    faulted, spare = run(
        f"{CHURN}        churn(15_000), reserved() / memory.stat_peak('allocated', 'cpu')"
    )
    assert (faulted < 250, spare < 1.2) == (True, True), (faulted, spare)


def test_what_churn_has_earned_ends_with_it():
    code = f"""{CHURN}
        kept.clear()
        zeros = [np.zeros(MiB, np.uint8) for _ in range(250)]
        eventually(lambda: rss() < 60), any(each.any() for each in zeros)
    """
    assert run(code, "idle_seconds=0.2") == (True, False)
