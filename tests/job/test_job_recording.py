"""`run --record`: the journal of a whole job, however it ends."""

import json
import os
import pickle
import re
import signal
import textwrap
import threading

import pytest
from helpers import MiB, in_own_mounts, python, unsanitized
from torch.cuda import _memory_viz

from memory.cli import main


@pytest.fixture
def record(tmp_path):
    def run(code, *options, to="t.pickle", **more):
        (tmp_path / "job.py").write_text("import os, numpy as np\n" + textwrap.dedent(code))
        return python(
            "-m", "memory", "run", "--record", to, *options, "job.py", cwd=tmp_path, **more
        )

    return run


@pytest.fixture
def report(tmp_path, capsys):
    def run(*options, name="t.pickle"):
        assert main(["report", str(tmp_path / name), *options]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in options else text

    return run


def left(place):
    return {
        row["name"].split("job.py:")[-1]: row["bytes"] for row in place["never_freed"]["by_line"]
    }


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_has_its_last_block_and_says_that_it_was_cut_short(
    record, report, tmp_path, how
):
    record("pass")
    result = record(f"""\
        for _ in range(100_000): np.empty(3)
        last = np.empty(12_345, np.uint8); os.kill(os.getpid(), {int(how)})
    """)
    (cpu,) = report("--json")
    assert (result.returncode, cpu["cut_short"], left(cpu)["3 in <module>"]) == (-how, True, 12_345)
    assert cpu["events"] > 200_000
    assert "cut short" in report()
    assert sorted(os.listdir(tmp_path)) == ["job.py", "t.pickle"]


def test_a_normal_end_leaves_a_snapshot_for_torchs_viewer_and_all_events(record, report, tmp_path):
    code = """\
        np.empty(50 << 20, np.uint8)
        for _ in range(5000): np.empty(3)
        held = np.empty(5 << 20, np.uint8)
    """
    assert "will not show its oldest" in record(code, "--max-events", "100").stderr
    snapshot = pickle.loads((tmp_path / "t.pickle").read_bytes())
    assert 100 <= len(snapshot["device_traces"][0]) <= 200
    assert "5.0MiB" in _memory_viz.trace(snapshot)
    (cpu,) = report("--json")
    assert (cpu["cut_short"], cpu["peak"]["bytes"] // MiB, cpu["dropped_events"]) == (False, 50, 0)
    assert cpu["job"] is not None
    assert main(["replay", str(tmp_path / "t.pickle")]) == 0


@pytest.mark.parametrize("way", ["fork", "spawn", "forkserver"])
def test_every_process_is_recorded_also_one_that_is_killed(record, report, way):
    result = record(f"""\
        import multiprocessing, subprocess, sys
        def work(nbytes):
            globals().pop("inherited", None)
            held = np.empty(nbytes, np.uint8); os.kill(os.getpid(), 9)
        if __name__ == "__main__":
            inherited = np.empty(9_000_000, np.uint8)
            context = multiprocessing.get_context({way!r})
            child = context.Process(target=work, args=[1_111_111], name="w")
            child.start(), child.join()
            subprocess.run([sys.executable, "-c", "import numpy; x = numpy.empty(2_222_222, 'u1')"])
    """)
    assert result.returncode == 0, result.stderr
    lines = {each["process"]: each["never_freed"]["by_line"] for each in report("--json")}
    found = {name: rows[0]["bytes"] for name, rows in lines.items() if rows}
    assert (found["job.py"], found["w"]) == (9_000_000, 1_111_111)
    assert any(each["peak"]["bytes"] // 100_000 == 22 for each in report("--json"))


def test_threads_and_a_burst_of_frees_lose_no_event(record, report):
    record("""\
        import threading, torch
        def work():
            held = [torch.empty(5) for _ in range(1200)]
        threads = [threading.Thread(target=work) for _ in range(300)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
    """)
    (cpu,) = report("--json")
    assert cpu["events"] >= 720_000 and not cpu["warnings"]
    assert not [name for name in left(cpu) if name.startswith("4 ")]


def test_code_that_takes_the_place_of_other_code_has_its_own_lines(record, report):
    record("""\
        held = []
        for n in range(1, 300):
            exec(compile("held.append(np.empty(n, np.uint8))", f"made{n}.py", "exec"))
    """)
    found = left(report("--json")[0])
    assert [found[f"made{n}.py:1 in <module>"] for n in range(1, 300)] == list(range(1, 300))


@unsanitized
def test_the_recorders_memory_is_bounded_to_the_very_end(record):
    result = record(
        """\
        for _ in range(1_500_000): np.empty(3)
        """,
        through=["sh", "-c", 'exec "$1" -c "$0" "$@"', _PEAK_OF_CHILD],
    )
    assert int(result.stdout) < 110 * MiB


_PEAK_OF_CHILD = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10)"
)


@pytest.mark.parametrize("size", ["4k", "2m"])
def test_a_small_disk_keeps_room_for_the_program_and_the_trace_its_peak(tmp_path, size):
    (disk := tmp_path / "disk").mkdir()
    (script := tmp_path / "job.py").write_text(
        "import shutil, numpy\nnumpy.empty(50 << 20, 'u1')\nheld = []\n"
        "for n in range(400_000):\n numpy.empty(3)\n"
        " if n % 2000 == 0: held.append(numpy.empty(999))\n"
        f"print(shutil.disk_usage('{disk}').free)"
    )
    code = f"""
        from helpers import python
        run = python("-m", "memory", "run", "--record", "{disk}/t.pickle", "{script}")
        assert run.returncode == 0, run
        print(run.stdout, run.stderr, python("-m", "memory", "report", "{disk}/t.pickle").stdout)
    """
    text = in_own_mounts(f"mount -t tmpfs -o size={size} none {disk}", code)
    if size == "4k":
        assert (text.count("warning"), "No space left" in text) == (1, True)
    else:
        assert int(text.split()[0]) > 1.5 * MiB and "warning" not in text
        assert "folded away" in text and "Peak: 50.00 MiB" in text
        assert re.search(r"Growth: (.*\n){4}.*job.py:6", text), text


@pytest.mark.parametrize("kib", [0, 64, 8000])
def test_a_limit_on_the_size_of_files_does_not_stop_the_program(record, kib):
    limited = ["bash", "-c", f'ulimit -f {kib}; exec "$@"', "bash"]
    result = record("for _ in range(100_000): np.empty(3)\nprint('done')", through=limited)
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
    assert ("warning" in result.stderr, "job peak" in result.stderr) == (kib < 8000, True)


@pytest.mark.parametrize(
    ("act", "is_kept"),
    [
        ("open('t.pickle', 'w').write('mine')", False),
        ("open('new', 'w').write('mine'); os.replace('new', 't.pickle')", True),
        ("os.remove('t.pickle')", True),
        ("import shutil; shutil.rmtree(os.getcwd())", True),
    ],
)
def test_nothing_done_to_the_file_hurts_the_program(record, report, tmp_path, act, is_kept):
    result = record(f"np.empty(7 << 20, 'u1'); {act}\nfor _ in range(100_000): np.empty(3)")
    assert result.returncode == 0, result.stderr
    assert "mine" not in act or (tmp_path / "t.pickle").read_text() == "mine"
    saved = re.search(r"trace saved to (\S+\.pickle)", result.stderr)
    assert bool(saved) == is_kept != ("the recording has stopped" in result.stderr)
    assert not saved or report("--json", name=saved[1])[0]["peak"]["bytes"] // MiB == 7


@pytest.mark.parametrize("flag", ["--record", "--summary"])
def test_a_second_run_is_refused_the_same_file(record, flag):
    result = record(
        f"""\
        import subprocess, sys
        name = "t.pickle" if {flag!r} == "--record" else "s.json"
        sys.exit(subprocess.call([sys.executable, "-m", "memory", "run", {flag!r}, name, "true"]))
        """,
        *("--summary", "s.json"),
    )
    assert (result.returncode, "another run is writing" in result.stderr) == (2, True)


def test_the_summary_and_the_report_have_one_peak(record, report, tmp_path):
    record("for n in range(1, 60): np.ones(n << 21, 'u1')", "--summary", "s.json")
    summary, (cpu,) = json.loads((tmp_path / "s.json").read_text()), report("--json")
    assert summary["peak"] == summary["used"] == cpu["job"]["peak"]["used"] > 118 * MiB


def test_a_kill_of_all_processes_leaves_both_files_current(record, report, tmp_path):
    code = """\
        import json, time
        def has_both():
            last = json.load(open("s.json"))["last"]
            return last["used"] > 90 << 20 and os.path.getsize("t.pickle") > size
        size = os.path.getsize("t.pickle")
        held = np.ones(90 << 20, np.uint8)
        while not has_both(): time.sleep(0.01)
        time.sleep(1); os.killpg(0, 9)
    """
    result = record(code, "--summary", "s.json", start_new_session=True)
    assert (result.returncode, result.stderr) == (-9, "")
    (cpu,), summary = report("--json"), json.loads((tmp_path / "s.json").read_text())
    assert (cpu["cut_short"], cpu["peak"]["bytes"] // MiB) == (True, 90)
    assert (summary["complete"], summary["processes"][0]["allocated"] // MiB) == (False, 90)


def test_the_programs_own_file_of_the_summarys_name_is_kept(record, tmp_path):
    result = record("open('s.json', 'w').write('{\"accuracy\": 1}')", "--summary", "s.json")
    assert json.loads((tmp_path / "s.json").read_text()) == {"accuracy": 1}
    (beside,) = tmp_path.glob("s.*.json")
    assert json.loads(beside.read_text())["complete"] and str(beside) in result.stderr


def test_an_optimizer_without_state_is_no_trouble(record):
    result = record("""\
        import torch
        class Odd(torch.optim.Optimizer):
            def step(self): pass
        optimizer = Odd([torch.ones(1, requires_grad=True)], {})
        optimizer.state = 5
        optimizer.step()
    """)
    assert result.returncode == 0, result.stderr


def test_a_program_that_closes_our_files_keeps_its_own(record, tmp_path):
    result = record("""\
        os.closerange(3, 100)
        files = [open(f"own{n}", "w+b") for n in range(10)]
        for _ in range(50_000): np.empty(3)
    """)
    assert result.returncode == 0, result.stderr
    assert [path.stat().st_size for path in tmp_path.glob("own*")] == [0] * 10


def test_another_kind_of_file_is_refused_and_kept(record, tmp_path):
    (tmp_path / "t.pickle").write_bytes(before := pickle.dumps({"accuracy": 0.9}, 4))
    result = record("print('ran')")
    assert (result.returncode, result.stdout, "would overwrite" in result.stderr) == (2, "", True)
    assert (tmp_path / "t.pickle").read_bytes() == before


def test_it_goes_through_links_and_pipes(record, report, tmp_path):
    (tmp_path / "link").symlink_to("real.pickle"), os.mkfifo(tmp_path / "pipe")
    record("x = np.empty(777, np.uint8)", to="link")
    assert (tmp_path / "link").is_symlink()
    reader = threading.Thread(
        target=lambda: (tmp_path / "piped").write_bytes((tmp_path / "pipe").read_bytes()),
        daemon=True,
    )
    reader.start()
    record("x = np.empty(777, np.uint8)", to="pipe")
    reader.join(60)
    for name in ("real.pickle", "piped"):
        assert left(report("--json", name=name)[0])["2 in <module>"] == 777


def test_our_threads_take_no_signal(record):
    result = record("""\
        import pathlib, signal, time, torch
        torch.nn.Linear(3, 3)(torch.ones(3))
        masks = [path.read_text().split("SigBlk:")[1].split()[0]
                 for path in pathlib.Path("/proc/self/task").glob("*/status")]
        assert len(masks) >= 2, masks
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1), time.sleep(0.2)
        print(signal.sigwait([signal.SIGUSR1]).name)
    """, env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})  # fmt: skip
    assert result.stdout == "SIGUSR1\n", result.stderr


def test_a_program_that_patches_with_gevent_is_unaffected(record):
    pytest.importorskip("gevent")
    result = record("""\
        from gevent import monkey; monkey.patch_all()
        import gevent, memory
        def work(name):
            with memory.tag(name):
                gevent.sleep(0.01)
                return np.empty(100, np.uint8)
        held = gevent.joinall([gevent.spawn(work, name) for name in "ab"])
        print([each.current for each in memory.tag_stats("cpu").values()])
    """)
    assert (result.stdout, "Error" in result.stderr) == ("[100, 100]\n", False), result.stderr


@pytest.mark.parametrize(("seconds", "is_left"), [(0.03, False), (5, True)])
def test_a_helper_that_ends_with_its_parent_is_not_said_to_be_left(record, seconds, is_left):
    result = record(f"""
        import subprocess as s, time
        helper = ["sh", "-c", "read line; exec sleep {seconds}"]
        held = s.Popen(helper, stdin=s.PIPE, stdout=s.DEVNULL, stderr=s.DEVNULL)
        time.sleep(0.2), os._exit(0)
    """)
    assert ("1 process is left running" in result.stderr) == is_left
