"""What tags, recording and replay cost."""

import contextlib
import itertools
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from timing import timer

import memory

ROOT = Path(__file__).parent.parent
ALLOC = "memory.alloc('cpu', 256)"


SERVE = f"""
import sys, memory
from timing import timer
memory.init()
alloc, control = timer({ALLOC!r}, dict(memory=memory)), timer("bytearray(256)", dict())
for _ in sys.stdin:
    print(alloc(), control(), flush=True)
"""


def test_switched_off(compare, tmp_path):
    """Against a build from which tags, recording and debugging are compiled out.

    Each build needs a process of its own. Processes differ by chance, so there are several of each,
    and each time is scaled by that of a bytearray in the same process.
    """
    build = [sys.executable, "setup.py", "-q", "build", "-b", tmp_path, "--build-lib", tmp_path]
    flags = {"DEVICE_MEMORY_BUILD_FLAGS": "-DDM_UNOBSERVED"}
    subprocess.run(build, cwd=ROOT, env=os.environ | flags, check=True)
    control = timer("bytearray(256)", {})()

    def built_in(folder, stack):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
        options["env"] = os.environ | {"PYTHONPATH": str(ROOT / "bench")}
        started = [subprocess.Popen([sys.executable, "-c", SERVE], **options) for _ in range(9)]
        turns = itertools.cycle([stack.enter_context(each) for each in started])

        def run():
            process = next(turns)
            print(file=process.stdin, flush=True)
            alloc, its_control = map(float, process.stdout.readline().split())
            return alloc * control / its_control

        return run

    with contextlib.ExitStack() as stack:
        usual, bare = built_in(ROOT, stack), built_in(tmp_path, stack)
        compare("alloc and drop, observers off", usual, "compiled out", bare, 1.03, rounds=501)


@pytest.mark.parametrize(
    ("work", "scope", "target"),
    [
        ("recording", memory.record, 2),
        ("under a tag", lambda: memory.tag("bench"), None),
    ],
)
def test_switched_on(compare, work, scope, target):
    run = timer(ALLOC, {"memory": memory})

    def observed():
        with scope():
            return run()

    compare(f"alloc and drop, {work}", observed, "without", run, target, rounds=31)


def test_with_a_stack(compare):
    """Under pytest the stack is some 45 frames deep, as a model's is."""
    run = timer(ALLOC, {"memory": memory})

    def observed():
        with memory.record(stacks=True):
            run()  # which names the frames, once
            return run()

    compare("alloc and drop, recording stacks", observed, "1.5 µs", lambda: 1.5e-6, 1, rounds=31)


def test_with_the_tag_argument(compare):
    tagged = "memory.alloc('cpu', 256, tag='bench')"
    names = {"memory": memory}
    compare("alloc and drop, with tag=", tagged, "without", ALLOC, 1.5, names)


def replay_timer(path, events):
    rng, live = random.Random(0), [None] * 2000
    sizes = [int(2 ** rng.uniform(8, 22)) for _ in range(200)]
    with memory.record(max_events=2 * events) as trace:
        for _ in range(events // 3 + len(live)):  # an allocation and its free are three events
            live[rng.randrange(len(live))] = memory.alloc("cpu", rng.choice(sizes))
    trace.save(path)

    def run(strategy):
        start = time.perf_counter()
        command = [sys.executable, "-m", "memory", "replay", path, "--strategy", strategy]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    return run


@pytest.mark.parametrize("strategy", ["pool", "direct"])
def test_replay(compare, tmp_path, strategy):
    million = replay_timer(tmp_path / "million.pickle", 1_000_000)
    work = f"replay of a million events, {strategy}"
    compare(work, lambda: million(strategy), "5 seconds", lambda: 5, 1, rounds=3)


def test_replay_grows_linearly(compare, tmp_path):
    one, two = (replay_timer(tmp_path / f"{n}.pickle", n * 1_000_000) for n in (1, 2))
    work = "replay of two million events"
    compare(work, lambda: two("pool"), "one million", lambda: one("pool"), 2.3, rounds=3)
