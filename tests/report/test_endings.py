"""The report leads with how the run ended, and with the process that matters."""

import pickle

import pytest
from helpers import COMMAND, MiB, python
from journals import CAUSE, REFUSAL, Journal, run, user

IMPORT = ("/env/site-packages/numpy/x.py", 1, "<module>"), ("<frozen importlib._bootstrap>", 1, "f")


@pytest.fixture
def journal():
    return Journal(version=2)


@pytest.fixture
def command(journal, tmp_path, capsys):
    return lambda name, *more, **status: run(
        capsys, name, journal.save(tmp_path / "t"), *more, **status
    )


@pytest.mark.parametrize(
    ("status", "later", "fatal"), [(1, 0, True), (1, 8, True), (1, 64 * MiB, False), (0, 0, False)]
)
def test_a_refusal_has_its_cause_and_is_fatal_or_handled(journal, command, status, later, fatal):
    main, worker = journal.process(), journal.process("worker")
    worker.alloc(900 * MiB, user(1))
    main.event(REFUSAL, 0, 64 * MiB, main.stack(user(5)))
    main.event(CAUSE, 1000 * MiB, 2)
    if later:
        main.alloc(later, user(6))
    main.note("ending", lines=[], status=status)
    (failure,) = command("report", "--json")[0]["failures"]
    assert (failure["cause"], failure["limit"], failure["fatal"]) == (
        "job_limit",
        1000 * MiB,
        fatal,
    )
    text = command("report")
    assert text.startswith("The run ended out of memory on cpu in main") == fatal
    assert ("The program went on" in text) != fatal
    assert "Cause: the job's limit, 1000.00 MiB." in text


def test_a_launchers_imports_do_not_lead(journal, command):
    journal.process("launcher").alloc(10, *IMPORT, user(1))
    assert command("report").startswith("Nothing was allocated")
    journal.process("rank").alloc(100, user(1))
    text = command("report")
    assert text.startswith("cpu in rank")
    assert "cpu in launcher" not in text


def test_a_replay_counts_the_whole_job_unless_a_place_is_named(journal, command):
    process = journal.process()
    process.alloc(100 * MiB)
    journal.sample(300 * MiB, (process, {}))
    text = command("replay", "--capacity", "200MiB", status=1)
    assert text.startswith("The job does not fit in 200.00 MiB: it used 300.00 MiB")
    assert not command("replay", "--capacity", "200MiB", "--json", status=1)[0]["fits"]
    assert ": fits in" in command("replay", "--capacity", "200MiB", "--place", "cpu")
    assert ": fits in" in command("replay", "--capacity", "300MiB")


def test_a_name_that_the_output_cannot_encode_is_escaped(journal, tmp_path):
    journal.process().alloc(100, ("/app/train.py", 3, "\u03c3"))
    path, latin = journal.save(tmp_path / "t"), {"PYTHONIOENCODING": "latin-1"}
    assert r"train.py:3 in \u03c3" in python(COMMAND, "report", path, env=latin).stdout


def test_blocks_with_no_python_line_get_a_telling_name(tmp_path, capsys):
    def block(size, *names):
        frames = [{"filename": "??", "line": 0, "name": name} for name in names]
        return {"size": size, "state": "active_allocated", "frames": frames}

    unwinder = "torch::unwind::unwind()", "c10::cuda::CUDACachingAllocator::malloc()"
    node = "torch::autograd::generated::MmBackward0::apply()"
    blocks = [block(3, *unwinder, "at::mm()", node), block(2, *unwinder, "at::mm()"), block(1)]
    segment = {"address": 0, "total_size": 6, "blocks": blocks}
    (path := tmp_path / "s").write_bytes(pickle.dumps({"segments": [segment]}))
    rows = run(capsys, "report", path, "--json")[0]["peak"]["by_line"]
    assert [row["name"] for row in rows] == [node, "at::mm()", "(from before the recording)"]
