"""`top`, on made-up journals, and on a real job in a real terminal."""

import shlex
import shutil
import subprocess

import pytest
from helpers import COMMAND, SAMPLES, MiB, eventually, needs_program
from journals import Journal, run, user

from memory.report.read.following import Follower

GROWING = """
import numpy, os, time
kept, arrays = [], []
while not os.path.exists("stop"):
    kept.append(b"x" * (500_000 * (len(kept) < 1500)))
    arrays.append(numpy.ones(300_000 * (len(kept) < 1500), "u1"))
    time.sleep(0.05)
"""


def job(seconds, gain, kind="python", part="other"):
    journal = Journal(version=2)
    process, site = journal.process("a \x1b[31m[bold]b"), journal.site(kind, user(9))
    for second in range(seconds + 1):
        journal.time, held = second * 10**9, second * gain * MiB
        figures = {"resident": held, part: held, "sites": {site: held}}
        journal.sample(100 * MiB + held, (process, figures), limit=500 * MiB)
    return journal


def test_it_gives_the_room_the_line_that_grows_and_the_time_left(tmp_path, capsys):
    text = " ".join(run(capsys, "top", job(100, 2).save(tmp_path / "t", ended=False)).split())
    assert "300.00 MiB used by 1 process. Room: 200.00 MiB of the 500.00 MiB of its limit." in text
    assert "It grows by 2.00 MiB a second, and at this rate has no room in 100.00 s." in text
    assert r"Python objects from /app/train.py:9 in main, in a \x1b[31m[bold]b (pid 100)" in text
    assert "not growing" in run(capsys, "top", job(100, 0).save(tmp_path / "t", ended=False))
    text = run(capsys, "top", job(100, 2).save(tmp_path / "t"))
    assert "the run has ended" in text
    assert "at this rate" not in text


@pytest.mark.parametrize(
    ("kind", "part", "rows"),
    [
        ("blocks", "pool", 1),
        ("blocks", "shared", 1),
        ("python", "other", 1),
        ("blocks", "other", 2),
    ],
)
def test_a_part_is_listed_only_if_no_line_explains_its_growth(tmp_path, capsys, kind, part, rows):
    text = run(capsys, "top", job(100, 2, kind, part).save(tmp_path / "t", ended=False))
    assert " ".join(text.split()).count(" in a ") == rows


def test_it_follows_a_file_that_grows_or_is_replaced_and_keeps_few_samples(tmp_path):
    follower = Follower(path := tmp_path / "t")
    for seconds in (3000, 3001, 3500):
        job(seconds, 0).save(tmp_path / "new", ended=False).replace(path)
        follower.read()
        assert follower.samples[-1].time == seconds * 10**9
        assert len(follower.samples) < 500


def test_other_files_are_refused(capsys):
    assert "not from `run --record`" in run(capsys, "top", SAMPLES / "trace-1.pickle", status=2)


@pytest.mark.parametrize(
    ("option", "width", "grows"),
    [
        ("--record", 100, ["Python objects from grow.py:5", "arrays from grow.py:6"]),
        ("--summary", 60, ["other memory in", "arrays in"]),
    ],
)
def test_in_a_terminal(tmp_path, option, width, grows):
    needs_program(not shutil.which("tmux") and "needs tmux")
    (tmp_path / "grow.py").write_text(GROWING)

    def tmux(*words):
        command = "tmux", "-S", "socket", "-f", "/dev/null", *words
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    def shows(*texts):
        is_shown = eventually(lambda: all(text in tmux("capture-pane", "-p") for text in texts))
        assert is_shown, tmux("capture-pane", "-p")

    command = COMMAND, "run", "--job-limit", "2GiB", option, "file", "grow.py"
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL):
        try:
            assert eventually(
                lambda: (tmp_path / "file").exists() and (tmp_path / "file").stat().st_size
            )
            top = f"{shlex.quote(COMMAND)} top file; echo status $?"
            script = f"unset COLUMNS LINES; trap : INT; {top}; read x; clear; {top} again; read x"
            tmux("new-session", "-d", "-x", str(width), "-y", "30", "sh", "-c", script)
            shows("file: running", "of the 2.00 GiB", *grows, "It grows by", "grow.py (pid")
            tmux("send-keys", "C-c")
            shows("status 0")
            tmux("send-keys", "Enter")
            assert eventually(lambda: "status" not in tmux("capture-pane", "-p"))
            (tmp_path / "stop").touch()
            shows("the run has ended", "status 0 again")
        finally:
            (tmp_path / "stop").touch()
            tmux("kill-server")
