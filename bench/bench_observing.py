"""What tags, recording and replay cost."""

import importlib.util
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from timing import timer

import memory
from memory._native import pool
from memory.backends import pending
from memory.backends.reuse import ReusePolicy

ROOT = Path(__file__).parent.parent
ALLOC = "memory.alloc('cpu', 256)"


def test_switched_off(compare, tmp_path):
    """Against a build of the pool from which tags, recording and debugging are compiled out."""
    build = [sys.executable, "setup.py", "-q", "build_ext", "-f", "-b", tmp_path, "-t", tmp_path]
    subprocess.run(
        build,
        cwd=ROOT,
        env=os.environ | {"DEVICE_MEMORY_BUILD_FLAGS": "-DDM_UNOBSERVED"},
        check=True,
    )
    spec = importlib.util.spec_from_file_location("bare.pool", next(tmp_path.glob("**/pool.*.so")))
    bare = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(bare)
    utils, cpu = memory.MemoryUtils.instance(), memory.Place("cpu")
    backend, standard = memory.get_backend(cpu), utils.methods

    def on(module):
        pages, reuse, routes = module.HostPages("auto"), ReusePolicy(place=cpu), module.Routes()
        routes.add(
            "cpu", None, module.Pool(module.Ledger("cpu"), cpu, backend, pages, reuse, caches=True)
        )
        router = module.Router(routes, None, module.Routes(), None, pending.poller())
        table = memory.MemoryMethods(alloc=router.alloc)
        utils.init(table)
        run = timer(ALLOC, {"memory": memory})
        return lambda: (utils.init(table), run())[1]

    compare("alloc and drop, observers off", on(pool), "compiled out", on(bare), 1.03, rounds=501)
    utils.init(standard)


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
