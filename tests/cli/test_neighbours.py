"""A project with a `memory` of its own, and variables and limits that others have set."""

import pickle
import sys

import pytest
from helpers import COMMAND, MiB, python

import memory


@pytest.fixture
def command(tmp_path):
    def run(*arguments, env=None):
        return python(COMMAND, *arguments, cwd=tmp_path, env=env)

    return run


@pytest.mark.parametrize("own", ["memory.py", "memory/__init__.py"])
@pytest.mark.parametrize("entry", ["-m", "-P"])
def test_pytest_works_beside_a_projects_own_memory(pytester, own, entry):
    (pytester.path / own).parent.mkdir(exist_ok=True)
    (pytester.path / own).write_text("SIZE = 3")
    pytester.makepyfile("""
        import memory, pytest
        def test_own(): assert memory.SIZE == 3
        @pytest.mark.no_memory_leaks
        def test_marked(): pass
    """)
    start = ["-m"] if entry == "-m" else ["-P", "-m"]  # the second is like the command `pytest`
    result = pytester.run(sys.executable, *start, "pytest")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines([f"no_memory_leaks needs the package*{own} has that name"])


def test_a_pytest_that_uses_no_marker_never_imports_the_library(pytester):
    pytester.makepyfile("import sys\ndef test_it(): assert 'memory' not in sys.modules")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"]])
def test_the_command_runs_a_program_as_python_would(command, tmp_path, program):
    (tmp_path / "job.py").write_text("import sys; print(sys.path, sys.argv[1:]); sys.exit(3)")
    ours, plain = command("run", *program, "-x"), python(*program, "-x", cwd=tmp_path)
    assert (ours.returncode, ours.stdout) == (3, plain.stdout)
    assert "warning" not in ours.stderr


def test_the_command_works_beside_another_memory(command, tmp_path):
    for name in ("memory", "attr", "argparse"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not this one')")
    (tmp_path / "job.py").write_text("import numpy; print(numpy.ones(1000).sum())")
    assert "cpu" in command("info", env={"PYTHONPATH": str(tmp_path)}).stdout
    result = command("run", "job.py", env={"PYTHONPATH": str(tmp_path)})
    assert (result.returncode, result.stdout) == (0, "1000.0\n")
    assert "cpu peak 7.8" in result.stderr


OWN = ("memory", "attr", "attrs", "fractions", "json", "shlex")


@pytest.mark.parametrize("when", ["before", "after", "on a later path"])
def test_the_program_gets_its_own_modules_and_is_limited_all_the_same(command, tmp_path, when):
    (folder := tmp_path / "lib" if when == "on a later path" else tmp_path).mkdir(exist_ok=True)
    for name in OWN[1:]:
        (folder / f"{name}.py").write_text("print('loaded', __name__); MINE = True")
    (folder / "memory").mkdir()
    (folder / "memory/__init__.py").write_text("MINE = True")
    (folder / "memory/job.py").write_text("MINE = True")
    names = ", ".join([*OWN, "memory.job"])
    (tmp_path / "job.py").write_text(f"""if True:
        import sys
        {f"import {names}" if when == "before" else ""}
        import numpy
        sys.path.insert(0, "lib")
        import {names}
        print([each.MINE for each in ({names})])
        try:
            numpy.ones(400 << 20, numpy.uint8)
        except MemoryError:
            sys.exit(3)
    """)
    ours = command("run", "--job-limit", "300MiB", "job.py")
    assert (ours.returncode, ours.stdout) == (3, python("job.py", cwd=tmp_path).stdout), ours.stderr
    assert "[True" in ours.stdout


def test_a_python_outside_a_job_is_as_if_the_library_were_not_installed():
    code = (
        "import sys; print([n for n in (*sys.modules, *map(repr, sys.meta_path)) if 'memory' in n])"
    )
    found = python("-c", code).stdout
    assert found.count("memory") == found.count("__editable__")


@pytest.mark.filterwarnings("error")
def test_a_platforms_variables_are_not_ours(monkeypatch):
    monkeypatch.setenv("MEMORY_LIMIT", "512MB")
    monkeypatch.setenv("MEMORY_DEBUG", "verbose")
    monkeypatch.setenv("MEMORY_SIM_DEVICES", "1")
    memory.init()
    assert (memory.get_limit("cpu"), len(memory.MemoryUtils.instance().places())) == (None, 2)
    memory.shutdown()
    monkeypatch.setenv("DEVICE_MEMORY_LIMIT", "2MiB")
    memory.init()
    assert memory.get_limit("cpu") == 2 * MiB
    memory.shutdown()
    monkeypatch.setenv("DEVICE_MEMORY_LIMIT", "2G")
    with pytest.raises(memory.InvalidValueError, match="DEVICE_MEMORY_LIMIT='2G'"):
        memory.init()


@pytest.mark.parametrize(
    ("call", "warns"),
    [
        ("set_limit('cpu', None)", True),
        ("set_limit('cpu', '2GiB')", True),
        ("init(limit='2GiB')", True),
        ("shutdown()", True),
        ("set_limit('cpu', '1MiB'), memory.set_limit('cpu', '1GiB')", False),
        ("set_limit('pinned', None)", False),
    ],
)
def test_lifting_the_operators_limit_is_not_silent(command, tmp_path, call, warns):
    (tmp_path / "job.py").write_text(f"import memory; memory.{call}")
    result = command("run", "--limit", "1GiB", "job.py")
    assert result.returncode == 0, result.stderr
    assert ("has replaced the 1.00 GiB of `run --limit`" in result.stderr) == warns


def test_the_command_leaves_no_frame_in_a_stack(command, tmp_path):
    (tmp_path / "job.py").write_text("import numpy\nheld = numpy.empty(12345, numpy.uint8)")
    assert command("run", "--record", "trace.pickle", "job.py").returncode == 0
    (events,) = pickle.loads((tmp_path / "trace.pickle").read_bytes())["device_traces"]
    (frames,) = (event["frames"] for event in events if event["size"] == 12345)
    assert [frame["filename"] for frame in frames] == [str(tmp_path / "job.py")]
