"""Under `run`, any command behaves as it would without."""

import contextlib
import os
import pty
import py_compile
import select
import shlex
import signal
import subprocess
import sys
import zipapp
from pathlib import Path

import psutil
import pytest
from helpers import COMMAND, eventually
from outside import descendants

PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
SIGNALS = Path(__file__).with_name("signal_counter.py")

# Shell lines, in which @ stands before the command under test.
LINES = [
    "@ true",
    "@ false",
    "@ echo 'a b' '' --record -m é",
    "@ printf '%s\\n' $'\\xff\\n'",
    "echo in | @ cat",
    "@ cat <data.txt >copy.txt",
    "@ sort -r data.txt",
    "@ grep absent data.txt",
    "@ ls missing",
    "@ tar cf - data.txt | tar tf -",
    "@ gzip -n data.txt",
    "@ sed -i s/b/c/ data.txt",
    "@ awk '{ print NR }' data.txt",
    "@ find . -name '*.txt'",
    "@ yes | head -1; echo ${PIPESTATUS[@]}",
    "@ sh -c 'exit 42'",
    "@ sh -c 'kill -TERM $$'",
    "ulimit -c 0; @ sh -c 'kill -SEGV $$'",
    "@ sh -c 'sleep 0.1 & echo early'",
    "@ sh -c 'echo three >&3' 3>three.txt",
    "@ ls /proc/self/fd 7<data.txt",
    "@ sh -c 'ls /proc/self/fd >fds.txt' <&- >&- 2>&-",
    "@ sh -c 'exec >&-; until [ -e done ]; do sleep 0.02; done' | { cat; touch done; }",
    "@ sh -c 'echo x >&2; exit 5' 2>&1 | true; echo ${PIPESTATUS[0]} | grep -cE '^(5|141)$'",
    "trap '' HUP INT; @ grep -E '^Sig(Blk|Ign)' /proc/self/status",
    "umask 027; ulimit -n 99; @ bash -c 'umask; ulimit -a; touch new; stat -c %a new'",
    "env -i PATH=$PATH A=$'\\xff' @ env | grep -v ^_DEVICE_MEMORY_JOB= | sort",
    "@ timeout 0.1 sleep 9",
    "timeout -s INT 1 @ sleep 9",
    "@ ./train.sh one",
    "@ ./no_shebang two",
    "@ no-such-command 2>/dev/null",
    "@ ./train.sh.copy 2>/dev/null",
    "@ make -s",
    "@ python tool.py --limit 3",
    "@ python -c 'import numpy; print(numpy.ones(9).sum()); 1 / 0'",
    "echo 'print(6 * 7)' | @ python -",
    "@ python -m json.tool <<<'{\"a\": 1}'",
    "@ pytest --version",
    "@ @ sh -c 'exit 9'",
]


def fill(folder):
    folder.mkdir()
    files = {
        "data.txt": "a\nb\n",
        "train.sh": '#!/bin/sh\necho "$0" "$@"\n',
        "train.sh.copy": "#!/bin/sh\n",
        "no_shebang": 'echo "$1"\n',
        "Makefile": "all:\n\techo made >out\n",
        "tool.py": "import sys; print(sys.argv, sys.flags)",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    for name in ("train.sh", "no_shebang"):
        (folder / name).chmod(0o755)
    return folder


def outcome(line, folder):
    """With the shell's reports of deaths left out, since those have a pid."""
    done = subprocess.run(
        ["bash", "-c", f"{line}\nexit $?"],
        cwd=folder,
        env=os.environ | PATH,
        capture_output=True,
        timeout=60,
    )
    errors = [
        each for each in done.stderr.splitlines() if not each.startswith((b"memory:", b"bash:"))
    ]
    return done.returncode, done.stdout, errors, {p.name: p.read_bytes() for p in folder.iterdir()}


@pytest.mark.parametrize("line", LINES)
def test_the_same_output_status_and_files(tmp_path, line):
    plain = outcome(line.replace("@ ", ""), fill(tmp_path / "plain"))
    assert outcome(line.replace("@ ", f"{COMMAND} run "), fill(tmp_path / "ours")) == plain


def test_whatever_python_takes_runs_in_this_python_with_its_options(tmp_path):
    (app := tmp_path / "app").mkdir()
    (app / "__main__.py").write_text("import sys; print(sys.argv, sys.executable, sys.flags)")
    (tmp_path / "bare").write_bytes((app / "__main__.py").read_bytes())
    py_compile.compile(app / "__main__.py", tmp_path / "x.pyc")
    zipapp.create_archive(app, tmp_path / "x.pyz")
    for target in (["app"], ["bare"], ["x.pyc"], ["x.pyz"], ["-m", "app"]):
        plain, ours = (
            subprocess.check_output([sys.executable, *start, *target, "-x"], cwd=tmp_path)
            for start in (["-Ou"], ["-Oum", "memory", "run"])
        )
        assert ours == plain


@contextlib.contextmanager
def started(*argv, **options):
    """Once the command has printed a line."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(
        [COMMAND, "run", *argv], start_new_session=True, **pipes, **options
    ) as run:
        try:
            run.stdout.readline()
            yield run
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


@pytest.mark.parametrize("own_group", [[], ["own-group"]])
def test_each_signal_arrives_once_whether_it_went_to_run_or_to_its_group(own_group):
    with started(SIGNALS, *own_group) as run:
        for send in (os.kill, os.killpg, os.killpg, os.kill):
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGRTMIN):
                send(run.pid, number)
                assert run.stdout.readline() == f"{int(number)}\n"
                run.send_signal(signal.SIGRTMAX)  # which would come after a second one
                assert run.stdout.readline() == f"{int(signal.SIGRTMAX)}\n"
        run.send_signal(signal.SIGHUP)
        assert run.wait(30) == 7


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_killing_run_leaves_no_orphan():
    script = "(env -i sleep 200 &); sleep 2; (setsid sleep 200 &); env -i sleep 200 & echo; wait"
    with started("sh", "-c", script) as run:
        assert eventually(lambda: len(descendants(run.pid)) == 4)
        everyone = [each.pid for each in psutil.Process(run.pid).children(True)]
        run.kill()
        assert eventually(lambda: all(map(is_gone, everyone)))


def test_run_stops_with_its_command_and_goes_on_when_that_alone_does():
    with started("sh", "-c", "echo; read line; exit 4", stdin=subprocess.PIPE) as run:
        (command,) = descendants(run.pid)
        os.kill(command, signal.SIGSTOP)
        assert eventually(lambda: psutil.Process(run.pid).status() == psutil.STATUS_STOPPED)
        os.kill(command, signal.SIGCONT)
        run.communicate("\n", timeout=30)
        assert run.returncode == 4


def test_a_terminal_with_job_control():
    ours, theirs = pty.openpty()
    shell = subprocess.Popen(
        ["setsid", "--ctty", "bash", "--norc", "-i"], stdin=theirs, stdout=theirs, stderr=theirs
    )
    seen = b""

    def type_and_expect(keys, text):
        nonlocal seen
        os.write(ours, keys.encode())
        while text.encode() not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        before, _, seen = seen.partition(text.encode())
        return before

    try:
        type_and_expect(shlex.join([COMMAND, "run", str(SIGNALS), "terminal"]) + "\n", "ready True")
        type_and_expect("\x03", "2\r\n")
        assert b"2\r\n" not in type_and_expect("\x1a", "Stopped")
        type_and_expect("fg\n", f"{int(signal.SIGCONT)}\r\n")
        type_and_expect("\x1c", "job peak")
        type_and_expect("echo status $?\n", "status 7")
    finally:
        shell.kill(), shell.wait()
        os.close(ours), os.close(theirs)


def test_as_process_1_it_reaps_orphans_and_passes_signals_on():
    unshare = ["unshare", "--map-root-user", "-pf", "--mount-proc"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this system does not allow a PID namespace")
    script = (
        "pid=$( (sleep 0.1 >/dev/null & echo $!) ); while [ -e /proc/$pid ]; do sleep 0.05; done; "
        "echo $PPID; kill -TERM 1; exec sleep 200"
    )
    argv = [*unshare, COMMAND, "run", "sh", "-c", script]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (128 + signal.SIGTERM, "1\n")
    assert "ended by SIGTERM" in done.stderr
