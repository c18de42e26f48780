"""Nothing that a program or its descendants do takes them out from under `--job-limit`."""

import os
import re
import subprocess

import pytest
from helpers import COMMAND, unsanitized

pytestmark = unsanitized
LIMIT = "--job-limit", "300MiB"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.mark.parametrize(
    "how",
    [
        "[sys.executable, '-c', ASK], env={}",
        "[sys.executable, '-c', ASK], env=os.environ | {'PYTHONPATH': 'src'}",
        "[sys.executable, '-c', ASK], env=os.environ | {'_DEVICE_MEMORY_JOB': '1.2.3.4 x'}",
        "[sys.executable, '-I', '-c', ASK], start_new_session=True, preexec_fn=int",
        f"[{COMMAND!r}, 'run', '--job-limit', '1GiB', sys.executable, '-c', ASK]",
    ],
)
def test_in_a_child(program, how):
    program(f"sys.exit(subprocess.call({how}))", *LIMIT, status=3)


def test_after_an_exec_which_leaves_nothing_counted(program):
    code = "import memory; assert len((j := memory.job_stats()).processes) == 1 and j.used < 80e6\n"
    program(
        f"""
        held = np.empty(200 * MiB, np.uint8)
        os.execve(sys.executable, [sys.executable, "-c", {code!r} + ASK], {{}})
        """,
        *LIMIT,
        status=3,
    )
    program(
        """
        if not (pid := os.fork()):
            held = np.empty(200 * MiB, np.uint8)
            os.execvp("sleep", ["sleep", "200"])
        until(lambda: pathlib.Path(f"/proc/{pid}/comm").read_text() == "sleep\\n")
        found, fits = row(pid), array_fits(200)
        os.kill(pid, 9)
        assert (found.name, found.joined, fits) == ("sleep", False, True)
        """,
        *LIMIT,
    )


@pytest.mark.parametrize(
    "act",
    [
        "os.closerange(3, 1000)",
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))",
        pytest.param("os.setuid(65534)", marks=as_root),
        pytest.param("os.chroot(os.getcwd())", marks=as_root),
    ],
)
def test_in_a_process_that_has_confined_itself_and_in_its_fork(program, act):
    program(
        f"""
        memory.job_stats()  # which loads a module
        {act}
        assert (array_fits(200), array_fits(400)) == (True, False)
        memory.release()
        if not os.fork():
            held = np.empty(150 * MiB, np.uint8)
            os._exit(3 if not array_fits(150) and len(memory.job_stats().processes) == 2 else 0)
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        """,
        *LIMIT,
        status=3,
    )


@as_root
def test_in_a_python_that_has_become_another_user_before_it_joins(program):
    """The library is loaded first, since that user may not be able to read this installation."""
    code = (
        "import os; from _device_memory import joining; joining.stay_out()\n"
        "import numpy, encodings.idna, memory.bootstrap, memory.job.descendant as descendant\n"
        "import memory; memory.init(); memory.install(torch=False); os.setuid(65534)\n"
        "descendant.join()\n"
    )
    program(f"sys.exit(subprocess.call([sys.executable, '-c', {code!r} + ASK]))", *LIMIT, status=3)


@pytest.mark.parametrize("namespaces", ["-rpf", "-rpf --mount-proc", "-n"])
def test_in_another_namespace(program, namespaces):
    unshare = ["unshare", *namespaces.split()]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this system does not allow those namespaces")
    code = "import numpy; held = numpy.empty(150 << 20, 'u1'), numpy.empty(150 << 20, 'u1')"
    result = program(f"subprocess.call([*{unshare}, sys.executable, '-c', {code!r}])", *LIMIT)
    assert re.search(r"the job's limit of 300(.*\n)+.*\(python\): 150\.00 MiB alloc", result.stderr)


def test_whatever_the_program_does_to_the_library(program):
    program(
        """
        import warnings
        warnings.simplefilter("ignore")
        methods = memory.MemoryMethods(alloc=lambda _, nbytes: bytearray(nbytes))
        own = lambda: memory.MemoryUtils.instance().init(methods)
        direct = lambda: memory.init(strategy="direct")
        for act in (memory.uninstall, direct, memory.shutdown, memory.init, memory.shutdown, own):
            act()
            assert (array_fits(100), array_fits(400)) == (True, False), act
        import torch
        try:
            torch.empty(400 * MiB, dtype=torch.uint8)
        except torch.OutOfMemoryError:
            sys.exit(3)
        """,
        *LIMIT,
        status=3,
    )


def test_with_no_limit_uninstall_is_still_heeded(program):
    program(
        """
        memory.uninstall()
        held = np.ones(MiB)
        assert memory.stat_current("allocated", "cpu") < MiB
        """,
        "--no-devices",
    )


def test_a_descendants_own_limit_ends_with_it(program):
    program(
        f"""
        inner = [{COMMAND!r}, "run", "--job-limit", "100MiB", sys.executable, "-c", ASK]
        assert subprocess.call(inner) == 3
        child = Child("spawn")
        child("memory.init(job_limit='200MiB')")
        assert not array_fits(400)
        child.kill()
        assert array_fits(400)
        """,
        *("--job-limit", "1GiB"),
    )


def test_a_python_that_cannot_join_runs_and_is_named(program):
    code = "import sys; held = b'x' * (60 << 20); print(flush=True); sys.stdin.read()"
    result = program(
        f"""
        child = subprocess.Popen([sys.executable, "-S", "-c", {code!r}], stdin=-1, stdout=-1)
        child.stdout.readline(), memory.job_stats(), child.communicate()
        """,
        *LIMIT,
    )
    assert re.search(r"python \(pid \d+\) used up to 6\d.*could not be refused", result.stderr)


def test_with_no_compiler_the_program_runs_and_is_told_what_is_missing(program, tmp_path):
    env = {"CXX": "no-such-compiler", "DEVICE_MEMORY_CACHE_DIR": str(tmp_path / "empty")}
    result = program(
        "import torch; print(int(torch.ones(5).sum()), array_fits(400))", *LIMIT, env=env
    )
    assert result.stdout == "5 False\n"
    assert re.search("program.py .*tensors .* cannot be refused.*no-such-compiler", result.stderr)


def test_a_worker_that_starts_in_a_full_job_can_still_pass_the_refusal_on(program):
    program(
        """
        held = b"x" * (320 * MiB)
        child = Child("spawn")
        assert child("import numpy.random; np.ones(100)") is None
        assert "the job's limit" in child("np.ones(20 * MiB, np.uint8)")
        """,
        *LIMIT,
    )
