"""job_stats(), the job's limit, and the processes that they cover."""

import json
import os
import re

import pytest
from helpers import MiB, child, unsanitized

import memory

pytestmark = unsanitized

WAYS = ["fork", "spawn", "forkserver", "subprocess"]


@pytest.mark.parametrize("way", WAYS)
def test_a_descendant_counts_exactly_and_until_it_dies(program, way):
    result = program(f"""
        memory.init(job=True), memory.install(torch=False)
        inherited = np.ones(100 * MiB, np.uint8)
        child = Child({way!r})
        own = child("x = np.ones(200 * MiB, np.uint8); answer = memory.stats('cpu').allocated")
        found, job = row(child.pid), memory.job_stats()
        assert found.allocated == own >= 200 * MiB, (found, own)
        assert 200 * MiB <= found.pool <= (256 if {way!r} == "fork" else 206) * MiB, found
        assert found.resident == found.pool + found.shared + found.mapped_files + found.other
        assert 300 * MiB <= sum(each.pool for each in job.processes) < 315 * MiB, job
        assert abs(job.resident / outside("Pss") - 1) < 0.02, job
        assert abs(job.used / outside("Pss_Anon", "Pss_Shmem") - 1) < 0.04, job
        child.kill()
        after = memory.job_stats()
        assert row(child.pid) is None and after.used < job.used - 200 * MiB, after
        assert after.peak >= job.used
        print(found.name)
    """)
    assert result.stderr == ""
    assert result.stdout.strip() == ("python" if way == "subprocess" else "helper")


@pytest.mark.parametrize(
    "how", ["[sys.executable, '-c', code]", "['sh', '-c', '\"$@\"; true', 'sh', *isolated]"]
)
def test_a_python_that_never_loads_the_library_is_sampled_from_outside(program, how):
    program(f"""
        memory.init(job=True)
        code = ("import os, sys; x = b'x' * (150 << 20); "
                "print(os.getpid(), 'memory' in sys.modules, flush=True); input()")
        isolated = [sys.executable, "-I", "-c", code]
        child = subprocess.Popen({how}, stdin=-1, stdout=-1, text=True)
        pid, loaded = child.stdout.readline().split()
        found = row(int(pid))
        assert (loaded, found.allocated, found.other > 150 * MiB) == ("False", 0, True), found
        assert len(memory.job_stats().processes) == 2 + ("sh" in child.args)
        assert not found.joined and row(os.getpid()).joined
        child.communicate("\\n")
        assert len(memory.job_stats().processes) == 1
    """)


def test_a_descendant_keeps_its_own_sitecustomize_path_and_memory_module(program, tmp_path):
    (site := tmp_path / "site").mkdir(), (other := tmp_path / "other").mkdir()
    (site / "sitecustomize.py").write_text("MINE = 1")
    (other / "memory.py").write_text("SIZE = 3")
    (other / "tool.py").write_text(
        "import sys, numpy, memory, sitecustomize\nprint(sitecustomize.MINE, memory.SIZE, sys.path)"
    )
    program(f"""
        os.environ["PYTHONPATH"] = {str(site)!r}
        run = lambda: subprocess.run([sys.executable, "other/tool.py"], capture_output=True)
        before, variables = run(), dict(os.environ)
        memory.init(job=True), memory.install(torch=False)
        inside = run()
        assert before.stdout.startswith(b"1 3")
        assert (inside.stdout, inside.stderr) == (before.stdout, b"")
        memory.shutdown()
        assert dict(os.environ) == variables
    """)


def test_a_descendant_may_still_choose_its_own_options(program):
    result = program("""
        memory.init(job=True), memory.install(torch=False)
        child = Child("spawn")
        child("memory.init(limit='8MiB'); x = np.ones(MiB, np.uint8)")
        assert "limit of 8.00 MiB" in child("np.ones(9 * MiB, np.uint8)")
        assert MiB <= row(child.pid).allocated < 2 * MiB
    """)
    assert result.stderr == ""


def test_mapped_files_shared_memory_and_arrow_are_named(program, tmp_path):
    pytest.importorskip("pyarrow")
    with (tmp_path / "weights.bin").open("wb") as file:
        file.write(bytes(120 * MiB)), file.flush(), os.fsync(file.fileno())
    program("""
        import pyarrow
        memory.init(job=True)
        before = memory.job_stats()
        weights = np.memmap("weights.bin", np.uint8, "c")
        weights.sum()
        name, found = os.path.abspath("weights.bin"), row(os.getpid())
        if name in found.largest_files:  # or else the folder is itself in memory
            assert found.largest_files[name] == 120 * MiB
            assert memory.job_stats().used < before.used + 10 * MiB
            weights[: 60 * MiB] = 1
            assert 55 * MiB < memory.job_stats().used - before.used < 70 * MiB
        else:
            assert found.shared >= 120 * MiB, found

        before = memory.job_stats()
        block, table = memory.alloc("shared", 80 * MiB), pyarrow.allocate_buffer(30 * MiB)
        child = Child("fork")
        job = memory.job_stats()
        shared = sum(each.shared for each in job.processes) - before.processes[0].shared
        assert 79 * MiB < shared < 84 * MiB
        assert 80 * MiB <= job.used - before.used < 100 * MiB, (job, before)
        assert row(os.getpid()).arrow == pyarrow.total_allocated_bytes() >= 30 * MiB
    """)


@pytest.mark.parametrize("way", WAYS)
def test_the_limit_refuses_in_whichever_process_asks_once_all_caches_are_gone(program, way):
    result = program(f"""
        memory.init(job_limit="500MiB", idle_seconds=None), memory.install(torch=False)
        child = Child({way!r})
        np.ones(300 * MiB, np.uint8)
        assert memory.stats("cpu").cached >= 300 * MiB
        assert child("x = np.ones(300 * MiB, np.uint8)") is None
        assert memory.stats("cpu").cached < 4 * MiB
        text = child("np.empty(250 * MiB, np.uint8)")
        assert "the job's limit of 500.00 MiB" in text, text
        assert f"{{child.pid}} (" in text and f"{{os.getpid()}} (program.py)" in text, text
        assert "300.0" in text and "mapped files" in text, text
        try:
            memory.alloc("cpu", 250 * MiB)
        except memory.OutOfMemoryError as error:
            assert (error.cause, memory.last_oom().limit) == ("limit", 500 * MiB)
        else:
            assert False
        child.kill()
        np.ones(300 * MiB, np.uint8)
        assert memory.job_stats().peak <= 500 * MiB
    """)
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("options", "take"),
    [
        ("", "memory.alloc('cpu', n)"),
        ("", "memory.alloc('shared', n)"),
        ("", "memory.alloc('pinned', n)"),
        ("strategy='direct'", "memory.alloc('cpu', n)"),
        ("", "(b := memory.Buffer('cpu', 40 * MiB), b.resize(n))"),
        ("", "(b := memory.Buffer('cpu', MiB, max_nbytes=1 << 30), b.resize(n))"),
    ],
)
def test_every_way_to_host_memory_is_held_to_the_limit_and_to_headroom(program, options, take):
    program(f"""
        memory.init(job=True, {options})
        def take(n):
            return {take}
        take(41 * MiB)
        memory.release()
        memory.init(job_limit=memory.job_stats().used + 200 * MiB)
        room = memory.headroom("cpu")
        assert 185 * MiB < room <= 200 * MiB, room
        try:
            take(room + 20 * MiB)
        except memory.OutOfMemoryError as error:
            assert "the job's limit" in str(error), error
        else:
            assert False
        held = take(memory.headroom("cpu"))
    """)


def test_unwritten_tensors_count_at_once(program):
    program("""
        import torch
        memory.init(job=True), memory.install()
        memory.init(job_limit=memory.job_stats().used + 300 * MiB)
        held = torch.empty(200 * MiB, dtype=torch.uint8)
        memory.job_stats()
        try:
            torch.empty(200 * MiB, dtype=torch.uint8)
        except torch.OutOfMemoryError as error:
            assert "the job's limit" in str(error), error
        else:
            assert False
    """)


def test_processes_that_grow_at_once_stop_together_near_the_limit(program):
    program("""
        memory.init(job_limit="600MiB"), memory.install(torch=False)
        children = [Child("fork") for _ in range(4)]
        for child in children:
            child.connection.send("held = []\\nwhile True: held.append(np.ones(5 * MiB, np.uint8))")
        assert all("the job's limit" in child.connection.recv() for child in children)
        assert 0.9 < outside("Pss_Anon", "Pss_Shmem") / (600 * MiB) < 1.02
    """)


@pytest.mark.parametrize("growth", ["x = b'x' * (300 * MiB)", "inherited[:] = 2"])
def test_growth_that_cannot_be_refused_is_warned_of_once_and_named(program, growth):
    result = program(
        f"""
        memory.init(job_limit="400MiB"), memory.install(torch=False)
        inherited = np.ones(250 * MiB, np.uint8)
        child = Child("fork")
        child({growth!r})
        deadline = time.monotonic() + 30
        while not os.path.getsize("/dev/stderr") and time.monotonic() < deadline:
            time.sleep(0.01)  # the warning comes unasked
        assert os.path.getsize("/dev/stderr")
        memory.job_stats(), child("y = b'y' * (20 * MiB)"), memory.job_stats()
        try:
            np.ones(8 * MiB, np.uint8)
        except MemoryError as error:
            print(child.pid, error)
        print(pathlib.Path("/dev/stderr").read_text())
    """,
        through=["sh", "-c", '"$@" 2>errors || { cat errors >&2; false; }', "sh"],
    )
    assert result.stdout.count("warning: the job has grown") == 1
    assert "Growth that could not be refused" in result.stdout
    if "b'x'" in growth:
        pid = result.stdout.split()[0]
        assert re.search(rf"The most, 3\d\d\.\d\d MiB, is in process {pid}", result.stdout)


def test_a_stopped_process_holds_nobody_up(program):
    """A round that waited for it would take 5 seconds, so thirty could not end in time."""
    program("""
        memory.init(job_limit="300MiB")
        child = Child("fork")
        child("block = memory.alloc('cpu', 200 * MiB)")
        os.kill(child.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        try:
            signal.alarm(100)
            for _ in range(30):
                assert row(child.pid).allocated == 200 * MiB
            assert (fits(20), fits(150)) == (True, False)
        finally:
            os.kill(child.pid, signal.SIGCONT)
    """)


def test_a_process_that_closes_all_descriptors_stays_in_the_job(program):
    program("""
        memory.init(job_limit="300MiB"), memory.install(torch=False)
        child = Child("fork")
        child(f"os.closerange(3, {child.connection.fileno() + 1}); x = np.ones(200 * MiB, 'u1')")
        assert row(child.pid).allocated >= 200 * MiB
        assert "the job's limit" in child("np.ones(200 * MiB, 'u1')")
    """)


def test_the_operators_limit_cannot_be_lifted_from_inside(program):
    result = program(
        """
        for wanted in (None, "1GiB"):
            memory.init(job_limit=wanted)
            assert memory.job_stats().limit == 300 * MiB
            assert (fits(220), fits(320)) == (True, False)
        memory.init(job_limit="200MiB")
        child = Child("spawn")
        child("memory.init(job_limit='250MiB')")
        assert memory.job_stats().limit == 200 * MiB
        assert "the job's limit" in child("memory.alloc('cpu', 210 * MiB)")
        child.kill()
        memory.shutdown()
        memory.init()
        assert memory.job_stats().limit == 300 * MiB
        assert (fits(220), fits(320)) == (True, False)
        """,
        *("--job-limit", "300MiB"),
    )
    assert result.stderr.count("which this process cannot raise") == 3


def test_the_summary_shows_the_peak_and_not_the_end(program, tmp_path):
    result = program(
        """
        child = Child("spawn")
        child("x = np.ones(200 * MiB, np.uint8); y = b'y' * (100 * MiB)")
        memory.job_stats()
        child.kill()
        """,
        *("--summary", "job.json"),
    )
    job = json.loads((tmp_path / "job.json").read_text())
    (helper,) = [each for each in job["processes"] if each["name"] == "helper"]
    assert (helper["allocated"] // MiB, helper["pool"] // (10 * MiB)) == (200, 20)
    assert job["resident"] == sum(each["resident"] for each in job["processes"])
    assert 300 * MiB < job["used"] <= job["peak"] < job["used"] + 10 * MiB
    assert (job["limit"], job["complete"], job["unattributed"] > 100 * MiB) == (None, True, True)
    assert re.search(r"helper \(pid \d+\): .* pool \(200\.\d+ MiB allocated\)", result.stderr)
    assert re.search(r"cannot attribute 1\d\d\.\d+ MiB", result.stderr)


def test_without_a_job_the_error_says_how_to_get_one(cpu):
    with pytest.raises(memory.StateError, match=r"init\(job=True\)"):
        memory.job_stats()
    memory.init(job_limit="50%")
    job = memory.job_stats()
    assert job.limit == memory.usage(cpu).total // 2
    assert json.loads(json.dumps(job.as_dict()))["processes"][0]["pid"] == os.getpid()
    memory.init(job_limit=None)
    with pytest.raises(memory.StateError):
        memory.job_stats()


@pytest.mark.parametrize("options", [{"job": "maybe"}, {"job_limit": "lots"}, {"job_limit": -1}])
def test_bad_options_are_named(options):
    ((name, value),) = options.items()
    with pytest.raises(memory.InvalidValueError, match=f"{name} .*{value}"):
        memory.init(**options)


def test_jobs_that_were_left_do_not_stay_mapped_and_no_thread_reads_one_that_has_gone():
    child("""
        import threading, memory
        from memory._native.ledger import job_headroom
        stop = threading.Event()

        def ask():
            while not stop.is_set():
                job_headroom()

        (thread := threading.Thread(target=ask)).start()
        for _ in range(300):
            memory.init(job_limit="8GiB")
            memory.shutdown()
        stop.set()
        thread.join()
        memory.init(job=True)
        memory.shutdown()
        assert "memfd:device-memory" not in open("/proc/self/maps").read()
    """)


def test_every_descendant_counts_whatever_it_is_and_however_many(program):
    result = program(
        """
        script = "for n in $(seq 600); do sleep 200 & done"
        script += "; (dd if=/dev/zero bs=200M count=1 &); wait"
        shell = subprocess.Popen(["sh", "-c", script], stdout=-1, start_new_session=True)
        try:
            shell.stdout.read(1)  # dd has filled its buffer, and is an orphan
            until(lambda: len(memory.job_stats().processes) == 603)
            (dd,) = (each for each in memory.job_stats().processes if each.name == "dd")
            assert 200 * MiB < dd.other < 202 * MiB
            assert (array_fits(50), array_fits(320)) == (True, False)
        finally:
            os.killpg(shell.pid, 9)
        """,
        *("--job-limit", "500MiB"),
    )
    assert re.search(r"dd \(pid \d+\) used up to 200\.\d+ MiB without the library", result.stderr)


@pytest.mark.parametrize("make", ["zeros", "ones"])
def test_inherited_pages_count_once_written_or_not(program, make):
    program(f"""
        memory.init(job_limit="700MiB"), memory.install(torch=False)
        inherited = np.{make}(300 * MiB, np.uint8)
        children = [Child("fork") for _ in range(4)]
        assert 300 * MiB < memory.job_stats().used < 370 * MiB
        children[0]("own = np.empty(100 * MiB, np.uint8), np.ones(100 * MiB, np.uint8)")
        assert 500 * MiB < memory.job_stats().used <= memory.job_stats().peak < 580 * MiB
        assert (array_fits(100), array_fits(220)) == (True, False)
    """)


@pytest.mark.parametrize("size", [400 * MiB, MiB // 2])
def test_what_a_fork_still_has_is_not_granted_again(program, size):
    program(f"""
        memory.init(job_limit="600MiB"), memory.install(torch=False)
        held = [np.ones({size}, np.uint8) for _ in range({400 * MiB // size})]
        child = os.fork() or time.sleep(200)
        try:
            for at in range(len(held)):
                held[at] = None
                held[at] = np.ones({size}, np.uint8)
        except MemoryError:
            pass
        taken = outside("Pss_Anon")
        os.kill(child, 9)
        assert taken < 620 * MiB and any(each is None for each in held), taken
    """)


def test_what_other_allocators_have_given_back_causes_no_refusal(program):
    pytest.importorskip("pyarrow")
    result = program(
        """
        import mmap, pyarrow, pyarrow.compute
        arena = mmap.mmap(-1, 300 * MiB, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        np.frombuffer(arena, np.uint8)[:] = 1
        arena.madvise(mmap.MADV_FREE)
        assert array_fits(350)
        memory.release()
        np.frombuffer(arena, np.uint8)[:] = 2  # which takes them back, with no page fault
        assert not array_fits(400)
        arena.close()
        column = pyarrow.array(np.arange(MiB))
        table = [pyarrow.compute.add(column, n) for n in range(55)]
        until(lambda: row(os.getpid()).arrow >= 440 * MiB)
        del table
        assert array_fits(300) and not array_fits(600)
        """,
        *("--job-limit", "600MiB"),
    )
    assert re.search(r"\(44\d\.\d+ MiB in Arrow's pool\)", result.stderr)


def test_the_warning_names_an_overwritten_file_and_names_stay_text(program, tmp_path):
    with (tmp_path / "weights\x1b.bin").open("wb") as file:
        file.truncate(250 * MiB)
    result = program(
        r"""
        context = multiprocessing.get_context("fork")
        context.Process(target=time.sleep, args=[200], name="é\x1b[2J\nb", daemon=True).start()
        until(lambda: memory.job_stats().processes[-1].name == "é\x1b[2J\nb")
        weights = np.memmap("weights\x1b.bin", np.uint8, "c")
        weights[:] = 1
        np.empty(20 * MiB, np.uint8)
        """,
        *("--job-limit", "200MiB"),
        status=1,
    )
    if "tmpfs" not in os.popen(f"stat -f -c %T {tmp_path}").read():
        assert re.search(
            r"warning: .* overwritten pages of the mapped file .*s\\x1b.bin", result.stderr
        )
    assert "\x1b" not in result.stderr and result.stderr.count("é\\x1b[2J") == 2


def test_a_member_has_no_descriptor_and_a_fork_no_thread(program):
    program(
        """
        assert sorted(os.listdir("/proc/self/fd")) == ["0", "1", "2", "3"]
        np.ones(50 * MiB, np.uint8)
        if not os.fork():
            os._exit(len(os.listdir("/proc/self/task") + os.listdir("/proc/self/fd")))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 1 + 4
        """,
        *("--record", "t"),
    )


def test_our_threads_never_touch_the_programs_descriptors(program):
    """They open files in /proc all the time, and would take the lowest free number."""
    program("""
        memory.init(job_limit="1GiB"), memory.install(torch=False)
        np.ones(20 * MiB, np.uint8)  # a cache, for the housekeeper to watch
        deadline = time.monotonic() + 1.5
        while time.monotonic() < deadline:
            os.closerange(3, 10)
            assert [os.open(os.devnull, os.O_RDONLY) for _ in range(3)] == [3, 4, 5]
    """)


def test_the_limit_holds_while_the_watch_is_stopped_or_gone(program):
    program(
        """
        os.kill(os.getppid(), signal.SIGSTOP)
        try:
            assert (array_fits(200), array_fits(400)) == (True, False)
            for _ in range(100_000): np.empty(3)
        finally:
            os.kill(os.getppid(), signal.SIGCONT)
        """,
        *("--job-limit", "300MiB", "--record", "t"),
    )
    result = program("""
        memory.init(job_limit="300MiB"), memory.install(torch=False)
        founder = os.getpid()
        if os.fork():
            os._exit(0)
        until(lambda: os.getppid() != founder)
        print(array_fits(200), array_fits(400), len(memory.job_stats().processes))
    """)
    assert result.stdout == "True False 1\n", result.stderr


def test_the_peak_has_the_pages_that_a_fork_copies_up_to_its_end(program, tmp_path):
    program(
        """
        import mmap
        # They make a sample slow, as a large program's mappings do.
        maps = [mmap.mmap(-1, 1, mmap.MAP_PRIVATE, 1 + n % 2 * 2) for n in range(10_000)]
        data = bytearray(b"x") * (300 * MiB)
        if not os.fork():
            for at in range(0, len(data), 3 * MiB):
                data[at : at + 3 * MiB : 4096] = bytes(768)
                time.sleep(0.02)
            time.sleep(0.5), os._exit(0)
        os.wait()
        """,
        *("--summary", "job.json"),
    )
    job = json.loads((tmp_path / "job.json").read_text())
    assert 560 * MiB < sum(each["other"] for each in job["processes"]) < 680 * MiB


def test_a_sample_taken_as_a_fork_ends_leaves_no_room_that_is_not_there(program):
    program(
        """
        held = b"x" * (300 * MiB)
        for turn in range(12):
            if not os.fork():
                time.sleep(turn / 1000), os._exit(0)
            memory.job_stats()
            os.wait()
            assert not fits(200), turn
        """,
        *("--no-devices", "--job-limit", "500MiB"),
    )


def test_short_lived_forks_do_not_raise_the_peak(program):
    program(
        """
        held = np.ones(200 * MiB, np.uint8)
        for turn in range(300):
            if not os.fork():
                np.ones(8 * MiB, np.uint8), os._exit(0)
            if turn % 3 == 0:
                memory.job_stats()  # which may come before the child has joined
            os.wait()
        assert memory.job_stats().peak < 300 * MiB
        """,
        "--no-devices",
    )
