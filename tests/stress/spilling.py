"""Threads make, resize and drop arrays that outgrow their job, beside forks that overwrite theirs
and are killed at random. Every array is checked."""

import argparse
import faulthandler
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback

import numpy as np
from helpers import MiB, allocated, eventually, verify_pools

import memory


def check(array, value):
    if not (array[::61] == value).all() or array[-1] != value:
        raise AssertionError(f"an array of {array.nbytes} bytes of {value} was overwritten")


def step(rng, held):
    choice, count = rng.random(), int(2 ** rng.uniform(13, 21))
    if choice < 0.5 or not held:
        array = np.zeros(count, np.int64)
        check(array, 0)
        array[:] = value = rng.getrandbits(62)
        held.append((array, value))
    elif choice < 0.7:
        array, value = held[rng.randrange(len(held))]
        kept = min(count, len(array))
        array.resize(count, refcheck=False)
        check(array[:kept], value)
        array[kept:] = value
    if choice > 0.8 or len(held) > 20:
        check(*held.pop(rng.randrange(len(held))))


def as_fork(rng, held):
    time.sleep(0.05)  # while the parent overwrites its own
    for array, value in held:
        check(array, value)
        array[:] = -1
    held.clear()
    for _ in range(60):
        step(rng, held)
    os._exit(0)


def work(seed, deadline, counts, forks):
    rng, held = random.Random(seed), []
    try:
        while time.monotonic() < deadline:
            step(rng, held)
            counts["operations"] += 1
            if not forks or rng.random() > 0.03:
                continue
            if not (pid := os.fork()):
                as_fork(rng, held)
            for position, (array, value) in enumerate(held):
                array += 1
                held[position] = array, value + 1
            if is_killed := rng.random() < 0.5:
                time.sleep(rng.uniform(0, 0.2))
                os.kill(pid, signal.SIGKILL)
            assert os.waitpid(pid, 0)[1] in (0, signal.SIGKILL * is_killed)
            counts["kills" if is_killed else "forks"] += 1
        for pair in held:
            check(*pair)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    faulthandler.dump_traceback_later(arguments.seconds + 300, exit=True)
    deadline = time.monotonic() + arguments.seconds
    counts = dict.fromkeys(("operations", "forks", "kills"), 0)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        memory.init(job=True)
        limit = memory.job_stats().used + 150 * MiB
        memory.init(job_limit=limit, spill=folder)
        memory.install(torch=False)
        threads = [
            threading.Thread(target=work, args=(3 * arguments.seed + n, deadline, counts, n == 0))
            for n in range(3)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        verify_pools()
        assert eventually(lambda: memory.job_stats().spill.current == 0)
        assert allocated() < MiB and not os.listdir(folder)
    total = memory.job_stats().spill.total
    assert total > 0
    print(f"{counts}, and {memory.format_size(total)} spilled; every array was intact")


if __name__ == "__main__":
    sys.exit(main())
