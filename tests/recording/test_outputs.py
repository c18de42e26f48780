"""Output files: what they may replace, and how."""

import gzip
import os
import pickle
import signal
import stat

import journals
import pytest
from helpers import SAMPLES, python
from journals import run

import memory
from memory.recording import outputs, trace_file

TRACE = SAMPLES / "trace-1.pickle"
WRITE = """if True:
    import os, pathlib, sys
    from memory.recording import outputs
    with outputs.replacing(pathlib.Path(sys.argv[1])) as file:
        file.write(b"new")
        file.flush()
        if sys.argv[2:]:
            os.kill(os.getpid(), 9)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out"


@pytest.fixture(params=["nameless", "with a name"])
def write(request, monkeypatch):
    if request.param == "with a name":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)

    def to(path):
        with outputs.replacing(path) as file:
            file.write(b"new")

    return to


@pytest.mark.parametrize("exists", [False, True])
def test_a_link_stays_and_its_target_is_replaced(write, path, tmp_path, exists):
    path.symlink_to("target")
    if exists:
        path.write_bytes(b"old")
    write(path)
    assert (path.is_symlink(), (tmp_path / "target").read_bytes()) == (True, b"new")
    assert sorted(os.listdir(tmp_path)) == ["out", "target"]


def test_the_mode_is_kept(write, path):
    path.write_bytes(b"old")
    path.chmod(0o604)
    write(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o604


def test_a_pipe_is_written_to(write, path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(path)
        assert (reader.read(), path.is_fifo()) == (b"new", True)


def test_standard_output_may_be_a_pipe_or_a_file_that_is_appended_to(path):
    assert python("-c", WRITE, "/dev/stdout").stdout == "new"
    path.write_bytes(b"old ")
    python("-c", WRITE, "/dev/stdout", through=["sh", "-c", '"$@" >> "$0"', str(path)])
    assert path.read_bytes() == b"old new"


def test_a_kill_leaves_the_old_file_and_nothing_else(path, tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except (OSError, AttributeError):
        pytest.skip("this file system has no nameless files")
    path.write_bytes(b"old")
    assert python("-c", WRITE, path, "kill").returncode == -signal.SIGKILL
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_traces_are_told_from_other_files(cpu, path):
    held = [memory.alloc(cpu, 64) for _ in range(3000)]
    segment = {"device": 0, "address": 0, "total_size": len(held), "blocks": []}
    snapshots = [memory.snapshot(), [segment], {"segments": [], "device_traces": [[]]}]
    traces = [TRACE.read_bytes(), journals.every_kind().save(path).read_bytes()]
    traces += [gzip.compress(traces[0]), *map(pickle.dumps, snapshots)]
    for data in traces:
        path.write_bytes(data)
        outputs.refuse_other_kind(path, "--record", trace_file.is_trace)
    others = [{"weights": [1]}, {"segments": [{"text": "hi"}]}, {"a": snapshots[2]}, os.stat(path)]
    for data in (
        b"print(1)",
        b"\x1f\x8bnot gzip",
        b"\x80\x04\x8d" + b"\x7f" * 9,
        *map(pickle.dumps, others),
    ):
        path.write_bytes(data)
        with pytest.raises(memory.InvalidValueError, match=r"--record would .*, which is no trace"):
            outputs.refuse_other_kind(path, "--record", trace_file.is_trace)


def test_nothing_is_lost_by_replacing_an_empty_or_missing_file(path):
    outputs.refuse_other_kind(path, "--record", lambda path: False)
    path.touch()
    outputs.refuse_other_kind(path, "--record", lambda path: False)


def test_html_replaces_only_a_page_of_ours(capsys, path):
    path.write_text(theirs := "<!doctype html><title>My notes</title>")
    assert "which is no page of ours" in run(capsys, "report", TRACE, "--html", path, status=2)
    assert path.read_text() == theirs
    path.write_text('<!doctype html><html lang="en"><title>Memory report: old</title>')
    for _ in range(2):
        run(capsys, "report", TRACE, "--html", path)
        assert "Memory report: trace-1.pickle" in path.read_text()


def test_a_page_on_standard_output_stands_alone():
    page = python("-m", "memory", "report", TRACE, "--html", "/dev/stdout").stdout
    assert page.startswith("<!doctype html>") and page.rstrip().endswith("</html>")
