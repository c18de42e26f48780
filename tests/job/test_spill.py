"""`run --spill`, under a limit that nothing enforces but us. tests/container has a real one."""

import json
import os
import re

import pytest
from helpers import COMMAND, MiB, python, unsanitized

pytestmark = unsanitized
SPILLING = ("--job-limit=200MiB", "--spill=.")


def summary(folder):
    return json.loads((folder / "s.json").read_text())


def test_a_refusal_mentions_it_and_then_the_job_finishes_and_says_what_spilled(program, tmp_path):
    body = """
        table = np.arange(50 * MiB)  # a head in RAM, and the rest on a file
        parts = [np.full(MiB, n) for n in range(20)]
        print(int(table.sum()), sum(int(each.sum()) for each in parts))
    """
    assert "run --spill DIR" in program(body, "--job-limit=200MiB", status=1).stderr
    result = program(body, *SPILLING, "--summary=s.json", "--record=t")
    assert result.stdout.split() == [str(sum(range(50 * MiB))), str(190 * MiB)]
    job = summary(tmp_path)
    spill, (first, second) = job["spill"], job["spill"]["lines"]
    assert 140 * MiB < job["peak"] < 200 * MiB
    assert 380 * MiB < spill["peak"] == spill["total"] == sum(spill["lines"].values()) < 440 * MiB
    assert (spill["folder"], spill["current"]) == (str(tmp_path), 0)
    source = (tmp_path / "program.py").read_text().splitlines()
    assert "arange" in source[int(re.search(r"program\.py:(\d+) in", first)[1]) - 1]
    assert re.search(rf"spilled 4\d\d\.\d+ MiB to {tmp_path}.*\n.* from {first}", result.stderr)
    report = python("-m", "memory", "report", tmp_path / "t").stdout
    assert "It spilled" in report and second[-25:] in report
    assert sorted(os.listdir(tmp_path)) == ["program.py", "s.json", "t"]


def test_what_has_made_way_takes_no_room_once_it_is_freed(program):
    body = """
        held = np.ones(140 * MiB, np.uint8)
        small = [np.ones(10_000) for _ in range(2400)]
        on_file = memory.job_stats().spill.current
        in_ram = memory.stat_current("reserved", "cpu") - on_file
        del held
        assert on_file > 20 * MiB and memory.stat_current("reserved", "cpu") <= in_ram
    """
    program(body, "--job-limit=320MiB", "--spill=.")


def test_a_job_that_fits_puts_nothing_on_files(program, tmp_path):
    body = """
        held = [np.ones(MiB) for _ in range(5)]
        if not os.fork():
            os._exit(0)
        os.wait()
        held += [np.ones(MiB) for _ in range(9)]
    """
    result = program(body, *SPILLING, "--summary=s.json")
    assert (summary(tmp_path)["spill"]["total"], "spill" in result.stderr) == (0, False)


@pytest.mark.parametrize("step", ["(a * 2 + a).sum()", "x = a * 2", "kept = [*kept[-1:], a * 2]"])
def test_temporaries_keep_room_in_ram_once_the_rest_has_outgrown_it(program, step):
    body = f"""
        held, kept, spilled = [np.ones(MiB // 2) for _ in range(80)], [], []
        for number in range(80):
            a = held[number]
            {step}
            if number in (19, 79):
                spilled.append(memory.job_stats().spill.total)
        print(spilled[1] - spilled[0])
    """
    assert program(body, *SPILLING).stdout == "0\n"


def test_results_that_pile_up_do_not_take_the_temporaries_room(program):
    body = """
        def scaled(a):
            return a * 2

        a, held = np.ones(MiB // 2), []
        for number in range(80):
            scaled(a).sum()
            held.append(scaled(a))
        job = memory.job_stats()
        print(job.spill.total - job.spill.current, job.used / job.limit)
    """
    freed, share = program(body, *SPILLING).stdout.split()
    assert (freed, float(share) < 0.93) == ("0", True)


def test_zeros_and_resizing(program):
    body = """
        zeros = np.zeros(40 * MiB)
        assert not zeros.any()
        del zeros
        grown = np.arange(1000)
        for count in (MiB, 10 * MiB, 40 * MiB, 41 * MiB, 2 * MiB, 1000):
            had = min(len(grown), count)
            grown.resize(count, refcheck=False)
            assert grown[had - 1] == had - 1 and not grown[had::999].any()
            grown[had:] = np.arange(had, count)
            assert (memory.job_stats().spill.current > 0) == (count > 30 * MiB), count
        del grown
        print(memory.stat_current("allocated", "cpu") < MiB, memory.job_stats().peak <= 200 * MiB)
    """
    assert program(body, *SPILLING).stdout == "True True\n"


def test_a_fork_and_its_parent_keep_their_own_values_within_the_limit(program, tmp_path):
    body = """
        held = [np.full(MiB, 1) for _ in range(25)] + [np.full(5 * MiB, 1)]

        def diverge(value, depth):
            ready, go = os.pipe()
            if not os.fork():
                os.read(ready, 1)
                assert all((each == value).all() for each in held)
                for each in held:
                    each[:] = value + 1
                if depth:
                    diverge(value + 1, depth - 1)
                held.clear()
                again = [np.zeros(MiB) for _ in range(25)]  # on the addresses of the copies
                os._exit(any(each.any() for each in again))
            for each in held:
                each[:] = -value
            os.write(go, b"x")
            assert os.wait()[1] == 0 and all((each == -value).all() for each in held)

        diverge(1, 1)
    """
    program(body, "--job-limit=250MiB", "--spill=.", "--summary=s.json")
    job = summary(tmp_path)
    assert job["peak"] <= 250 * MiB
    assert job["spill"]["lines"]["copies for forks"] > 400 * MiB


def test_tensors_are_private_until_they_are_shared(program, tmp_path):
    body = """
        import torch
        held, table = torch.ones(70, MiB), torch.ones(100, MiB)
        assert memory.job_stats().spill.current and not table.is_shared()
        for way in ("fork", "spawn"):
            rows = torch.utils.data.TensorDataset(table[:4])
            workers = {"num_workers": 1, "multiprocessing_context": way}
            loader = torch.utils.data.DataLoader(rows, None, **workers)
            assert [int(row.sum()) for (row,) in loader] == [MiB] * 4
            assert table.is_shared() == (way == "spawn")  # as with torch alone
            if way == "fork":
                other = torch.ones(100, MiB)
                other.resize_(101, MiB)
                view = other[99]
                assert other.share_memory_().is_shared() and view.sum() == MiB
                if not os.fork():
                    other[99, 0] = 5
                    os._exit(0)
                os.wait()
                assert view[0] == 5
        try:
            torch.ones(100, MiB).pin_memory()
        except torch.OutOfMemoryError as error:
            print(str(error).split(".")[0])
    """
    result = program(body, "--job-limit=800MiB", "--spill=.", "--summary=s.json")
    assert result.stdout == "pinned out of memory\n"
    assert summary(tmp_path)["peak"] <= 800 * MiB


def test_sharing_and_shared_data_stay_within_the_limit(program, tmp_path):
    body = """
        import torch
        held = [torch.ones(10 * MiB) for _ in range(12)]
        places = {str(memory.place_of(each.share_memory_())) for each in held}
        rows = memory.SharedList(bytes(10_000) for _ in range(10_000))
        table = memory.shared_once(str(os.getpid()), lambda: torch.ones(30 * MiB))
        print(*sorted(places), memory.place_of(table), len(rows[-1]))
    """
    result = program(body, "--job-limit=450MiB", "--spill=.", "--summary=s.json")
    assert result.stdout.split() == ["disk", "shared", "disk", "10000"]
    assert summary(tmp_path)["peak"] <= 450 * MiB


FULL = "held = [np.full(MiB, n) for n in range(30)]"
INTACT = "assert all((each == n).all() for n, each in enumerate(held))"


def test_blocks_in_ram_make_way_for_what_cannot_spill(program, tmp_path):
    body = f"""
        {FULL}
        small = [np.ones(10_000) for _ in range(800)]
        children = [Child("spawn") for _ in range(2)]
        {INTACT}
        for each in children:
            each.connection.send(None)
            each.process.join()
        held.clear()
        print(memory.job_stats().spill.current)
    """
    assert program(body, *SPILLING, "--summary=s.json").stdout == "0\n"
    job = summary(tmp_path)
    assert job["peak"] < 205 * MiB and job["spill"]["lines"]["blocks moved out of RAM"] > 60 * MiB


@pytest.mark.parametrize(
    ("wait", "moves"),
    [("go.wait()", True), ("go.wait(600)", False), ("os.read(ready, 1)", False)],
)
def test_no_block_moves_while_another_thread_could_wake_by_itself(program, wait, moves):
    body = f"""
        import threading
        go, (ready, _) = threading.Event(), os.pipe()
        threading.Thread(target=lambda: {wait}, daemon=True).start()
        {FULL}
        try:
            small = [np.ones(10_000) for _ in range(800)]
        except MemoryError as error:
            assert "no other thread at work" in str(error)
        {INTACT}
        print("blocks moved out of RAM" in memory.job_stats().spill.lines)
    """
    assert program(body, *SPILLING).stdout == f"{moves}\n"


def test_from_code_it_reaches_descendants_and_the_metrics_and_can_be_turned_off(program):
    body = """
        memory.init(spill=".")
        assert memory.job_stats().limit == memory.usage("cpu").total * 9 // 10
        memory.init(job_limit="200MiB")
        memory.install(torch=False)
        code = "import numpy; print(numpy.ones(300 << 20, 'u1').sum())"
        subprocess.run([sys.executable, "-c", code], check=True)
        with memory.tag("table"):
            held = np.ones(300 * MiB, "u1")
        assert memory.tag_stats("cpu")["table"].current == 300 * MiB
        metrics = {each.name: each.samples for each in memory.prometheus_collector().collect()}
        assert metrics["device_memory_job_spilled_bytes"][0].value > 100 * MiB
        assert len(metrics["device_memory_job_spilled_by_line_bytes"]) == 2
        assert metrics["device_memory_job_spill_written_bytes"][0].value > 100 * MiB
        memory.init(spill=None)
        try:
            np.ones(300 * MiB, "u1")
        except MemoryError:
            print(held.sum())
    """
    assert program(body).stdout.split() == [str(300 * MiB)] * 2


def test_a_limit_on_cpu_still_holds(program):
    result = program("np.ones(50 * MiB)", *SPILLING, "--limit=300MiB", status=1)
    assert "Cause: the limit" in result.stderr


def test_a_folder_that_will_not_do_stops_the_run_before_it_starts():
    result = python(COMMAND, "run", "--spill=/dev/shm", "echo", "started")
    assert (result.returncode, result.stdout) == (2, "")
    assert "--spill cannot be '/dev/shm': it is in RAM" in result.stderr
