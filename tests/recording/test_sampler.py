"""What `run --record` learns of memory outside the pool, in real programs."""

import subprocess
import textwrap

import pytest
from helpers import COMMAND, ROOT, MiB, python
from journals import run

from memory.report.read import reading

# It waits until the supervisor has written a sample, so nothing here depends on timing.
PREAMBLE = """import os, sys, time
def settle():
    for _ in range(4):
        size = os.path.getsize("t")
        while os.path.getsize("t") == size:
            time.sleep(0.01)
"""


@pytest.fixture
def record(tmp_path):
    def record(body, status=0):
        (tmp_path / "p.py").write_text(PREAMBLE + textwrap.dedent(body))
        result = python(COMMAND, "run", "--record", "t", "p.py", cwd=tmp_path)
        assert result.returncode == status, result.stderr
        return reading.read(tmp_path / "t")

    def held(trace, mark):
        """For each sample and process: the kinds and the MiB of the line with this comment."""
        lines = (tmp_path / "p.py").read_text().splitlines()
        number = next(n for n, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))
        return [
            (pid, site.kind, nbytes / MiB)
            for sample in trace.job
            for pid, detail in sample.details.items()
            for site, nbytes in detail.sites.items()
            if f"p.py:{number} " in site.origin.line
        ]

    record.most = lambda trace, mark: max(held(trace, mark), key=lambda each: each[2])[1:]
    record.held = held
    return record


def test_small_and_large_objects_are_estimated_and_their_frees_seen(record):
    trace = record("""
        small = [None] * (1 << 19)
        for n in range(len(small)):
            small[n] = b"x" * (95 + (n < 0))  # small
        large = [bytes(1 << 20) for _ in range(50)]  # large
        for n in range(1 << 20):
            passing = str(n) * 20  # passing
        settle()
        del small
        settle()
        os._exit(0)
    """)
    assert record.most(trace, "small") == ("python", pytest.approx(64, rel=0.15))
    assert record.most(trace, "large") == ("python", pytest.approx(50, rel=0.01))
    assert not record.held(trace, "passing")
    (last,) = trace.job[-1].details.values()
    assert sum(last.sites.values()) < 55 * MiB


def test_each_lines_blocks_are_counted_in_full(record):
    trace = record("""
        import numpy
        kept = [numpy.ones(100_000, "u1") for _ in range(100)]  # kept
        for _ in range(100):
            numpy.ones(1 << 20, "u1")  # passing
        settle()
        del kept[10:]
        settle()
        os._exit(0)
    """)
    assert record.most(trace, "kept") == ("blocks", 10**7 / MiB)
    assert record.held(trace, "kept")[-1][1:] == ("blocks", 10**6 / MiB)
    assert all(size <= 1 for _, kind, size in record.held(trace, "passing") if kind == "blocks")


def test_a_native_library_and_arrow_are_seen(record, tmp_path):
    source = ROOT / "bench/corpus/native.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "native.so"], check=True)
    pytest.importorskip("pyarrow")
    trace = record("""
        import ctypes, pyarrow, zlib
        streams = [zlib.compressobj() for _ in range(100)]  # raw
        library = ctypes.CDLL("./native.so")
        library.work(1 << 16, 1024, 1)  # leaked
        library.work(1 << 16, 1024, 0)  # freed
        kept = [pyarrow.allocate_buffer(1 << 20) for _ in range(40)]  # arrow
        for _ in range(40):
            pyarrow.allocate_buffer(1 << 19, resizable=True).resize(1 << 18)  # dropped
        settle()
    """)
    assert record.most(trace, "leaked") == ("native", pytest.approx(64, rel=0.15))
    assert record.most(trace, "raw") == ("native", pytest.approx(26, rel=0.25))
    assert record.most(trace, "arrow") == ("native", pytest.approx(40, rel=0.02))
    assert record.held(trace, "freed") == record.held(trace, "dropped") == []


def test_a_fork_has_its_own_samples_and_its_copies_and_its_kill_are_noted(record, tmp_path, capsys):
    trace = record("""
        import numpy
        array = numpy.ones(64 << 20, "u1")
        items = [str(n) * 12 for n in range(500_000)]  # built
        if not (pid := os.fork()):
            sum(map(len, items))
            own = numpy.ones(20 << 20, "u1"), bytes(8 << 20)  # own
            import memory
            memory.job_stats(), settle()
            os.kill(os.getpid(), 9)
        os.waitpid(pid, 0)
    """)
    ((parent, *_), (child, *_)) = record.held(trace, "built")[0], record.held(trace, "own")[0]
    assert {pid for pid, *_ in record.held(trace, "built")} == {parent} != {child}
    detail = max(
        (s.details[child] for s in trace.job if child in s.details), key=lambda d: d.copied
    )
    assert 50 < detail.copied / MiB < 90
    assert detail.inherited / MiB == pytest.approx(64, abs=0.1)
    text = run(capsys, "report", tmp_path / "t")
    assert text.startswith(f"p.py (pid {child}) was ended by SIGKILL")
    assert "(copied pages)" in text


def test_a_real_refusal_has_its_cause(record):
    trace = record(
        """
        import memory
        memory.init()
        with memory.tag("kv", limit=1000):
            memory.alloc("cpu", 2000)
        """,
        status=1,
    )
    (failure,) = (failure for each in trace.histories for failure in each.failures)
    assert (failure.cause, failure.limit, trace.status) == ("tag_limit", 1000, 1)


def test_threads_forks_and_tracemalloc_work_and_nothing_is_imported(record):
    record("""
        assert not {"memory", "json", "numpy", "libcore"} & set(sys.modules)
        import threading, tracemalloc, zlib
        def churn():
            while not done:
                zlib.compress(bytes(200_000))
        done, threads = False, [threading.Thread(target=churn) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(30):
            if not (pid := os.fork()):
                os._exit(len(zlib.decompress(zlib.compress(bytes(300_000)))) != 300_000)
            assert os.waitpid(pid, 0)[1] == 0
        done = True
        for thread in threads:
            thread.join()
        tracemalloc.start()
        kept = bytes(1 << 20)
        assert tracemalloc.get_traced_memory()[0] > 1 << 20
        tracemalloc.stop()
    """)


def test_a_subinterpreter_starts_and_a_trace_that_is_cut_off_is_refused(record, tmp_path, capsys):
    record("""
        import importlib
        name = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
        interpreters = importlib.import_module(name)
        interpreters.destroy(interpreters.create())
    """)
    (path := tmp_path / "t").write_bytes(path.read_bytes()[:-20])
    assert "its end is cut off" in run(capsys, "check", path, "--no-growth", status=2)
