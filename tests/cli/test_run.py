"""python -m memory run, and python -m memory info."""

import json
import re

import pytest
from helpers import python


@pytest.fixture
def run(tmp_path):
    def run(code, *options, target=("program.py",)):
        (tmp_path / "program.py").write_text(code)
        return python("-m", "memory", "run", *options, *target, cwd=tmp_path)

    return run


def report(path):
    return json.loads(python("-m", "memory", "report", path, "--json").stdout)


@pytest.mark.parametrize("target", [["program.py"], ["-m", "program"]])
@pytest.mark.parametrize("ending", ["", "sys.exit(7)", "sys.exit('no')", "1 / 0"])
def test_the_program_cannot_tell(run, tmp_path, target, ending):
    code = f"""if True:
        import atexit, pickle, sys, __main__
        class Mine: ...
        atexit.register(lambda: print(len(pickle.dumps(Mine()))))
        print(sys.argv, __name__, __file__, sys.path[0], vars(__main__) is globals())
        {ending}
    """
    target = [*target, "--limit", "-m", "a b"]
    ours, plain = run(code, target=target), python(*target, cwd=tmp_path)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.partition("memory: job peak")[:2] == (plain.stderr, "memory: job peak")


def test_tensors_and_arrays_are_counted(run):
    result = run("import numpy, torch; x = torch.empty(2**20); numpy.empty(2**20)")
    assert re.search(r"\nmemory: cpu peak 12\.0\d MiB .* 4\.0\d MiB at exit\n$", result.stderr)


def test_a_program_that_runs_out_of_memory_leaves_its_trace(run, tmp_path):
    code = "import torch\ndef main():\n x = torch.empty(2**20)\n torch.empty(2**21)\nmain()"
    result = run(code, "--limit", "10MiB", "--record", "t.pickle")
    assert (result.returncode, "torch.OutOfMemoryError" in result.stderr) == (1, True)
    (cpu,) = report(tmp_path / "t.pickle")
    assert cpu["failures"][0]["line"].endswith("program.py:4 in main")
    assert cpu["never_freed"]["by_line"][0]["name"].endswith("program.py:3 in main")


@pytest.mark.parametrize(
    ("options", "target", "text"),
    [
        (["--limit", "lots"], ["program.py"], "'lots'"),
        (["--record", "no/folder/t.pickle"], ["program.py"], "no/folder/t.pickle"),
        (["--record", "program.py"], ["program.py"], "would overwrite"),
        (["--job-limit", "lots"], ["program.py"], "--job-limit must be a size"),
        (["--summary", "program.py"], ["program.py"], "would overwrite"),
        (["--summary", "no/folder/s.json"], ["program.py"], "no/folder/s.json"),
        (["--summary", "x", "--record", "x"], ["program.py"], "both name"),
        ([], ["missing.py"], "missing.py"),
        ([], [], "needs a script"),
        (["--soft-limit", "2GiB", "--job-limit", "1GiB"], ["program.py"], "must be below"),
        (["--soft-signal", "USR1"], ["program.py"], "needs --soft-limit"),
        (["--soft-limit", "1GiB", "--soft-signal", "USR3"], ["program.py"], "'USR3'"),
        (["--job-limit", "90"], ["program.py"], "only 90 bytes"),
        (["--record", "."], ["program.py"], "Is a directory"),
    ],
)
def test_bad_arguments_stop_before_the_program(run, options, target, text):
    result = run("print('ran')", *options, target=target)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert text in result.stderr


def test_info_lists_the_places():
    env = {"DEVICE_MEMORY_SIM_DEVICES": "1"}
    rows = json.loads(python("-m", "memory", "info", "--json", env=env).stdout)
    assert [row["place"] for row in rows[:3]] == ["cpu", "pinned", "sim:0"]
    assert rows[2]["free_memory"] == rows[2]["total_memory"] == 2**30
    table = python("-m", "memory", "info", env=env, loaded="torch").stdout
    assert re.search(r"sim:0 +Simulated device +sim +1\.00 GiB", table)


def test_the_program_may_shut_the_library_down(run):
    assert run("import memory; memory.shutdown(); import numpy").returncode == 0


@pytest.mark.parametrize(
    "options", ["limit='64MiB'", "idle_seconds=1", "huge_pages='never'", "debug=True"]
)
def test_the_programs_own_init_applies_to_a_place_that_run_has_used(run, options):
    result = run(f"""if True:
        import numpy, memory
        early = numpy.ones(2**20)
        buffer = memory.Buffer("cpu", 2**20)
        memory.init({options})
        late = numpy.ones(2**20)
        buffer.resize(2**22)
        print(memory.stat_current("allocated", "cpu") >> 22, early.sum() == late.sum())
        del early
        print(memory.stat_current("allocated", "cpu") >> 22, memory.get_limit("cpu"))
    """)
    limit = 2**26 if "limit" in options else None
    assert result.stdout == f"5 True\n3 {limit}\n", result.stderr


@pytest.mark.parametrize("order", ["import numpy; {}", "{}; import numpy"])
def test_the_program_may_choose_no_pool(run, order):
    init = "import memory; memory.init(strategy='direct')"
    result = run(order.format(init) + "; print(numpy.ones(999).sum())")
    assert result.stdout == "999.0\n" and re.search("no.* counted.*'direct'", result.stderr)


def test_a_variable_that_chooses_no_pool_is_named():
    result = python("-m", "memory", "run", "-m", "this", env={"DEVICE_MEMORY_STRATEGY": "direct"})
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.endswith("on cpu, but DEVICE_MEMORY_STRATEGY='direct'\n")
