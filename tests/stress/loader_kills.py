"""Kills a DataLoader's worker or its parent at a random moment, again and again.

Every batch is checked when it comes and again after the kill, and nothing may be left over.
"""

import argparse
import contextlib
import ctypes
import faulthandler
import gc
import os
import random
import signal
import sys
import time
import traceback
import zlib
from pathlib import Path

import numpy as np
import psutil
import torch
from helpers import MiB, eventually, shared_files
from loader_cases import Items

import memory


def item(i):
    values = np.random.default_rng(i).integers(0, 256, 1 << 10 + i % 11, np.uint8)
    return torch.from_numpy(values), values.copy(), zlib.crc32(values)


def check(batch):
    tensor, array, checksum = batch
    assert zlib.crc32(tensor.numpy()) == zlib.crc32(array) == checksum


def loader(count):
    dataset = Items(count, item)
    return torch.utils.data.DataLoader(dataset, None, num_workers=2, collate_fn=tuple)


def parent(report):
    """Runs until it is killed, or a worker is."""
    kept, count = [], 0
    batches = iter(loader(10**6))
    try:
        os.write(report, b".")
        for count, batch in enumerate(batches):
            check(batch)
            kept = [*kept[-4:], batch] if count % 3 == 0 else kept
    except RuntimeError as error:
        assert "DataLoader worker (pid" in str(error), error
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in psutil.Process().children():
        worker.kill()
        worker.wait()
    memory.release("shared")
    for batch in kept:
        check(batch)
    assert sum(shared_files()) < 20 * MiB


def shared_memory():
    return int(Path("/proc/meminfo").read_text().split("\nShmem:")[1].split()[0]) * 1024


def one_kill(rng):
    started, report = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setpgid(0, 0)
            faulthandler.register(signal.SIGALRM, chain=True)  # a hang fails, with its stack
            signal.alarm(120)
            parent(report)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(report)
    assert os.read(started, 1)
    os.close(started)
    victim = rng.choice([pid, *(each.pid for each in psutil.Process(pid).children())])
    time.sleep(rng.uniform(0, 0.08))
    os.kill(victim, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)  # orphaned workers take 5 s to notice
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    assert status == (-signal.SIGKILL if victim == pid else 0), status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: orphans are ours to wait for
    memory.init()
    memory.install(loaders=True)
    list(loader(1))  # its imports, once
    gc.freeze()
    rng, names, before = random.Random(arguments.seed), os.listdir("/dev/shm"), shared_memory()
    for _ in range(arguments.kills):
        one_kill(rng)
    assert set(os.listdir("/dev/shm")) <= set(names)
    assert eventually(lambda: shared_memory() < before + 8 * MiB), shared_memory() - before
    print(f"{arguments.kills} kills; every batch was intact, and nothing is left")
    return 0


if __name__ == "__main__":
    sys.exit(main())
