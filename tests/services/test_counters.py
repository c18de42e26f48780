import pytest
from helpers import GiB, MiB, allocated, reserved, together

import device_contexts
import memory
from memory import Usage
from memory.backends.host import within_container


def test_counters_are_exact_and_peaks_reset(place):
    counter = memory.counter("ALLOCATED", place)
    kept = memory.alloc(place, 1001)
    memory.alloc(place, 3 * MiB)
    assert (counter.current, counter.peak) == (1001, 1001 + 3 * MiB)
    assert memory.stat_peak("Reserved", place) >= counter.peak
    memory.reset_peak(place)
    stats = memory.stats(place)
    assert (stats.allocated_peak, stats.allocations, stats.frees) == (kept.nbytes, 2, 1)
    assert stats.reserved_peak == stats.reserved == reserved(place)
    assert (stats.rss is not None) == (place.kind == "cpu")


def test_counters_are_exact_across_threads(place):
    def work():
        return [memory.alloc(place, n) for n in range(1, 301)][::2]

    kept = together(*[work] * 4)
    assert allocated(place) == sum(block.nbytes for blocks in kept for block in blocks)


def test_scopes_nest_and_survive_reset_peak(place):
    with memory.measure(place) as outer:
        memory.alloc(place, 8 * MiB)
        memory.reset_peak(place)
        with memory.measure(place) as inner:
            kept = memory.alloc(place, MiB)
    kept.free()
    assert (outer.peak, inner.peak, outer.delta, inner.delta) == (8 * MiB, MiB, MiB, MiB)


def test_scopes_overlap_out_of_order(cpu):
    old = memory.alloc(cpu, 50)
    first, second = memory.measure(cpu).__enter__(), memory.measure(cpu).__enter__()
    old.free()
    first.__exit__()
    together(lambda: memory.alloc(cpu, 80).free())
    second.__exit__()
    assert (first.peak, first.delta, second.peak, second.delta) == (0, -50, 30, -50)
    with pytest.raises(memory.StateError, match="with"):
        _ = memory.measure(cpu).peak


def test_every_path_of_a_free_returns_the_bytes(place):
    stream = device_contexts.get("sim").new_stream()
    stream.pause()
    stream.launch(int)
    for deferred in (False, False, True):
        block = memory.alloc(place, 1000)
        if deferred:
            memory.record_stream(block, stream)
        del block
        assert allocated(place) == 0
    memory.release(place)
    assert reserved(place) > 0
    stream.resume()
    assert memory.release(place) > 0
    assert reserved(place) == 0


def test_unknown_and_unsupported_stats_say_so(cpu):
    with pytest.raises(memory.InvalidValueError, match=r"allocated, reserved.*'used'"):
        memory.stat_current("used", cpu)
    with pytest.raises(memory.UnsupportedError, match="install"):
        memory.stat_current("torch_allocated", cpu)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("8GiB", 8 * GiB), (" 512 mb", 512 * 10**6), ("1.5KiB", 1536), ("50%", GiB // 2), ("0", 0)],
)
def test_limits_are_read_as_people_write_them(sim, text, nbytes):
    memory.set_limit(sim, text)
    for bad in ("-1", "1e3", "8 gigs", "1,5GiB", "1.5", 1.5):
        with pytest.raises(memory.Error, match=repr(bad)):
            memory.set_limit(sim, bad)
    assert memory.get_limit(sim) == nbytes


def test_usage_is_sane(cpu):
    free, total = memory.usage(cpu)
    assert 0 < free < total


V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"
HOST = Usage(600, 1000)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a", {f"{V2}/a/memory.max": "max", f"{V2}/a/memory.current": "900"}, HOST),
        ("4:memory:/a", {f"{V1}/a/memory.limit_in_bytes": "9223372036854771712"}, HOST),
        (
            "0::/a/b",
            {
                f"{V2}/a/b/memory.max": "500",
                f"{V2}/a/b/memory.current": "10",
                f"{V2}/a/memory.max": "300",
                f"{V2}/a/memory.current": "100",
            },
            (200, 300),
        ),
        (
            "0::/",
            {
                f"{V2}/memory.high": "400",
                f"{V2}/memory.current": "390",
                f"{V2}/memory.stat": "anon 40\ninactive_file 350\n",
            },
            (360, 400),
        ),
        (
            "4:cpu,memory:/docker/abc\n0::/",
            {
                f"{V1}/memory.limit_in_bytes": "200\n",
                f"{V1}/memory.usage_in_bytes": "250",
                f"{V1}/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
            },
            (50, 200),
        ),
        ("0::/a", {f"{V2}/a/memory.max": "\xff12", f"{V2}/a/memory.stat": "\0 ?"}, HOST),
        ("nonsense", {}, HOST),
    ],
)
def test_container_limits(tmp_path, groups, files, expected):
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert within_container(HOST, tmp_path) == expected
