"""Runs in the guest: a job that grows by arrays beside something else, until it is refused.

    grow.py CASE SEED

It prints the job's figures at that moment, and the cgroup's own, as JSON.
"""

import json
import mmap
import multiprocessing
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np

import memory

MiB = 1 << 20
BESIDE = 100 * MiB


def unreclaimable():
    """By another route than the library's: all that is charged, less the caches."""
    group = Path(os.environ["CGROUP"])
    is_v2 = (group / "memory.current").exists()
    charged = int((group / ("memory.current" if is_v2 else "memory.usage_in_bytes")).read_text())
    stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    caches = ("active_file", "inactive_file", "slab_reclaimable")
    return charged - sum(int(stat.get(name if is_v2 else f"total_{name}", 0)) for name in caches)


def grow(seed):
    sizes, held = random.Random(seed), []
    try:
        while True:
            held.append(np.ones(sizes.randint(MiB // 4, 12 * MiB), np.uint8))
            if sizes.random() < 0.2:
                held.pop(sizes.randrange(len(held)))
    except MemoryError as error:
        assert "the job's limit" in str(error), error
    return held, unreclaimable()


def work(seed, connection):
    connection.send(None), connection.recv()
    held, at_refusal = grow(seed)
    connection.send(at_refusal), connection.recv()
    return held


def workers(way, count, seed):
    context, connections = multiprocessing.get_context(way), []
    for number in range(count):
        ours, theirs = context.Pipe()
        context.Process(target=work, args=[seed + number + 1, theirs], daemon=True).start()
        connections.append(ours)
    for each in connections:
        each.recv(), each.send(None)
    return connections


def c_child():
    command = ["dd", "if=/dev/zero", f"bs={BESIDE}", "count=1"]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    child.stdout.read(1)
    return child


def tmpfs_file():
    with open("/dev/shm/left", "wb") as file:
        for _ in range(BESIDE // MiB):
            file.write(bytes(MiB))


def overwritten_weights():
    with open("weights.bin", "w+b") as file:
        file.truncate(BESIDE)
        weights = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
    np.frombuffer(weights, np.uint8)[::4096] = 1
    return weights


def file_io():
    loop = "while :; do dd if=/dev/zero of=log bs=1M count=450; echo; cat log >/dev/null; done"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen(["sh", "-c", loop], start_new_session=True, **pipes)
    child.stdout.readline()  # the cache now fills the container
    return child


def main(case, seed):
    inherited = np.ones(60 * MiB, np.uint8)
    if case in ("fork", "spawn"):
        beside, connections = None, workers(case, 3 if case == "fork" else 1, seed)
    else:
        beside, connections = globals()[case](), []
    held, at_refusal = grow(seed)
    at_refusals = [at_refusal, *(each.recv() for each in connections)]
    if case == "file_io":
        os.killpg(beside.pid, 9)
        beside.wait()
    job = memory.job_stats().as_dict()
    print(json.dumps({"job": job, "kernel": unreclaimable(), "at_refusals": at_refusals}))
    return inherited, beside, held


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
