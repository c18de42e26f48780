"""The level that refuses nothing, and its signal."""

import json
import sys

import pytest
from helpers import COMMAND, MiB, python, unsanitized

import memory

pytestmark = unsanitized


def test_it_is_passed_at_once_stays_passed_and_is_seen_by_all(program):
    program("""
        memory.init(job_soft_limit="300MiB", idle_seconds=None), memory.install(torch=False)
        child = Child("fork")
        child("np.ones(200 * MiB, np.uint8)")
        held = np.ones(200 * MiB, np.uint8)
        assert not memory.past_soft_limit()  # the child's cache has made way
        more = np.empty(100 * MiB, np.uint8)
        assert memory.past_soft_limit() and child("answer = memory.past_soft_limit()")
        del held, more
        memory.release()
        assert memory.job_stats().soft_limit == 300 * MiB and memory.past_soft_limit()
        memory.init(job_soft_limit="400MiB")
        assert not memory.past_soft_limit()
        objects = b"x" * (400 * MiB)
        until(memory.past_soft_limit)
    """)


def test_the_command_gets_the_signal_once(program, tmp_path):
    result = program(
        """
        got = []
        signal.signal(signal.SIGUSR1, lambda *_: got.append(memory.past_soft_limit()))
        held = np.ones(100 * MiB, np.uint8)
        memory.job_stats()
        assert not got
        for _ in range(3):
            np.ones(150 * MiB, np.uint8), memory.release(), memory.job_stats()
        print(got)
        """,
        *("--soft-limit", "200MiB", "--soft-signal", "sigusr1", "--summary", "s.json"),
    )
    assert result.stdout == "[True]\n" and "passed its soft limit of 200.00 MiB" in result.stderr
    summary = json.loads((tmp_path / "s.json").read_text())
    assert (summary["past_soft_limit"], summary["soft_limit"]) == (True, 200 * MiB)


def test_it_needs_init_and_must_lie_below_the_limit():
    with pytest.raises(memory.NotInitializedError):
        memory.past_soft_limit()
    with pytest.raises(memory.InvalidValueError, match=r"below job_limit.*got"):
        memory.init(job_limit="8GiB", job_soft_limit="9GiB")
    memory.init()
    assert memory.past_soft_limit() is False


def test_a_fork_that_founds_a_job_counts_what_it_has_inherited(program):
    program("""
        held = b"x" * (100 * MiB)
        for _ in range(20):
            if not os.fork():
                memory.init(job_soft_limit="45MiB")  # it has half of what it shares
                os._exit(memory.past_soft_limit())
            assert os.wait()[1] == 1 << 8
    """)


def test_behind_a_launcher_the_process_that_handles_the_signal_gets_it():
    code = (
        "import signal, sys, time; signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5))\n"
        "held = b'x' * (150 << 20)\nfor _ in range(2000): time.sleep(0.05)"
    )
    launcher = ["sh", "-c", '"$@"; echo $?', "sh", sys.executable, "-c", code]
    result = python(COMMAND, "run", "--soft-limit", "99MiB", "--soft-signal", "USR1", *launcher)
    assert (result.returncode, result.stdout) == (0, "5\n")
