"""The job on a real kernel, in a cgroup of each version. `make test-container` runs these."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from guest import Guest, why_unavailable
from helpers import COMMAND, MiB, needs_program, python
from journals import run as command

SIZE = 400 * MiB
RUN = [COMMAND, "run"]
CASES = ["c_child", "tmpfs_file", "fork", "spawn", "overwritten_weights", "file_io"]
ROUNDS = int(os.environ.get("TEST_CONTAINER_ROUNDS", "1"))
LEAK = "held = []\nwhile True: held.append(b'x' * (4 << 20))"
STATS = "import json, memory; print(json.dumps(memory.job_stats().as_dict()))"


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(f"v{n}")) for n in (1, 2)]
)
def guest(request):
    needs_program(why_unavailable())
    with Guest(request.param) as booted:
        yield booted


def run_to_one_kill(guest, argv, limit):
    """The kernel now and then counts a second kill, as when it picks another process while its
    first victim is still giving its pages back. That is another case than these tests are about."""
    for _ in range(4):
        result = guest.run(argv, limit)
        if result.oom_kills <= 1:
            break
    return result


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("case", CASES)
def test_a_growing_job_is_refused_near_its_limit_and_never_killed(guest, case, seed):
    program = Path(__file__).with_name("grow.py")
    result = guest.run([*RUN, "--job-limit", "90%", str(program), case, str(10 * seed)], SIZE)
    assert (result.returncode, result.oom_kills) == (0, 0), result.stderr
    found = json.loads(result.stdout)
    job, lowest = found["job"], min(found["at_refusals"])
    print(f"\nfigures: {case} {lowest / job['limit']:.3f} {job['used'] / found['kernel']:.3f}")
    assert job["limit"] == SIZE * 9 // 10
    assert lowest >= 0.9 * job["limit"], found
    assert job["used"] == pytest.approx(found["kernel"], rel=0.03), found
    named = {
        "c_child": sum(each["other"] for each in job["processes"] if each["name"] == "dd"),
        "tmpfs_file": job["container"]["tmpfs"],
        "overwritten_weights": sum(job["processes"][0]["overwritten_files"].values()),
    }
    for name, nbytes in named.items():
        assert nbytes == pytest.approx(100 * MiB * (name == case), abs=3 * MiB), job


def test_a_kill_is_explained_with_what_held_the_memory(guest):
    result = run_to_one_kill(guest, [*RUN, "--summary", "s.json", sys.executable, "-c", LEAK], SIZE)
    assert (result.returncode, result.oom_kills) == (-9, 1), result.stderr
    said = re.search(r"the OOM killer ended python \(pid (\d+)\)", result.stderr)
    assert said and re.search(r"just before.*\n.*python.* 3\d\d\.\d+ MiB other", result.stderr)
    summary = json.loads(guest.shell("cat s.json"))
    (kill,) = summary["oom_kills"]
    assert (summary["complete"], summary["signal"], kill["pid"]) == (False, "SIGKILL", int(said[1]))
    assert 0.85 * SIZE < kill["before"]["used"] <= summary["peak"] < 1.01 * SIZE


def test_a_killed_descendant_is_named_and_another_kill_is_not_put_down_to_memory(guest):
    script = '"$0" -S -c "$1"; sleep 2; kill -9 $$'
    result = run_to_one_kill(guest, [*RUN, "sh", "-c", script, sys.executable, LEAK], SIZE // 2)
    assert (result.returncode, result.oom_kills) == (-9, 1), result.stderr
    assert re.findall(r"OOM killer ended (\w+)", result.stderr) == ["python"]
    assert "SIGKILL, and not by the kernel's OOM killer" in result.stderr


def test_a_neighbour_counts_against_a_limit_on_the_container_and_not_against_a_share(guest):
    neighbour = 'dd if=/dev/zero bs=100M count=1 | { head -c1 >/dev/null; "$@"; }'
    program = STATS + "; memory.init(job_limit='40%'); " + STATS
    argv = ["sh", "-c", neighbour, "sh", *RUN, "--job-limit", "90%", sys.executable, "-c", program]
    result = guest.run(argv, SIZE)
    whole, share = map(json.loads, result.stdout.splitlines())
    assert whole["container"]["other_processes"] == pytest.approx(100 * MiB, rel=0.05)
    assert (share["container"], share["used"] < whole["used"] - 100 * MiB) == ({}, True)


def test_what_only_one_version_has(guest, tmp_path, capsys):
    if guest.version == 1:
        on_ecs_the_limit_is_on_a_group_that_is_not_mounted(guest)
    else:
        the_files_are_good_when_the_supervisor_is_killed_too(guest, tmp_path, capsys)


def on_ecs_the_limit_is_on_a_group_that_is_not_mounted(guest):
    hide = 'mount --bind "$CGROUP/command" /sys/fs/cgroup/memory; exec "$@"'
    argv = ["unshare", "-m", "sh", "-ec", hide, "sh", *RUN, "--job-limit", "90%"]
    result = guest.run([*argv, sys.executable, "-c", STATS], SIZE, 'mkdir "$CGROUP/command"')
    job = json.loads(result.stdout)
    assert (job["limit"], "tmpfs" in job["container"]) == (SIZE * 9 // 10, True)


def the_files_are_good_when_the_supervisor_is_killed_too(guest, tmp_path, capsys):
    leak = "import numpy\nheld = []\nwhile True: held.append(numpy.ones(4 << 20, 'u1'))"
    argv = [*RUN, "--summary", "s.json", "--record", "t", sys.executable, "-c", leak]
    result = guest.run(argv, SIZE, 'echo 1 >"$CGROUP/memory.oom.group"')
    assert (result.returncode, "memory:" in result.stderr) == (-9, False)
    summary = json.loads(guest.shell("cat s.json"))
    assert not summary["complete"] and summary["last"]["used"] > 0.7 * SIZE
    (tmp_path / "t").write_bytes(bytes.fromhex(guest.shell("od -An -v -tx1 t")))
    (cpu,) = command(capsys, "report", tmp_path / "t", "--json")
    assert cpu["cut_short"] and cpu["peak"]["bytes"] > 0.6 * SIZE


def test_swap_is_room_only_where_the_container_may_use_it(guest):
    program = (
        "import memory; memory.init()\n"
        "try: print(memory.alloc('shared', 130 << 20).nbytes)\n"
        "except MemoryError: print('refused')"
    )
    allow = {
        1: 'echo 600M >"$CGROUP/memory.memsw.limit_in_bytes"',
        2: 'echo max >"$CGROUP/memory.swap.max"',
    }
    guest.shell("mkswap /dev/vdb; swapon /dev/vdb")
    try:
        argv = [sys.executable, "-c", program]
        without, with_swap = (
            guest.run(argv, 128 * MiB, text) for text in ("", allow[guest.version])
        )
    finally:
        guest.shell("swapoff /dev/vdb")
    assert (without.stdout, without.oom_kills) == ("refused\n", 0), without.stderr
    assert with_swap.stdout == f"{130 * MiB}\n", with_swap.stderr


@pytest.mark.parametrize(("name", "live"), [("embeddings", 288), ("forked", 120)])
def test_a_job_that_outgrows_its_container_finishes_by_spilling(guest, name, live):
    size, argv = 96 * MiB, [Path(__file__).with_name("outgrow.py"), name, live]
    result = guest.run([*RUN, "--spill", "/scratch", *argv], size, env={"COUNT_DISK": 1})
    assert (result.returncode, result.oom_kills) == (0, 0), result.stderr
    found = json.loads(result.stdout)
    assert found["result"] == json.loads(python(*argv).stdout)["result"]
    if name == "embeddings":
        assert 1.5 * size < found["pass"]["read"] < 0.95 * found["live"], found
        assert found["pass"]["written"] < 0.05 * found["temporaries"], found


def test_a_disk_that_fills_gives_errors_and_no_bus_error(guest):
    guest.shell("mkfs.ext4 -qF -m0 /dev/vdb 64M; mkdir -p small; mount /dev/vdb small")
    try:
        argv = [sys.executable, Path(__file__).with_name("fill_disk.py")]
        result = guest.run(argv, env={"SMALL": "/scratch/small"})
    finally:
        guest.shell("umount small")
    assert (result.returncode, result.stdout) == (0, "refused\n"), result.stderr
