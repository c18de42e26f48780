"""One pattern of use in this process: `python bench/patterns.py NAME [--install]`.

These are the patterns on which a caching allocator tends to do worse than glibc. It prints one JSON
object: the seconds taken, and the resident bytes above the start. Those are the peak, or for a
pattern that ends by asking its allocator for the memory back, what is left.
"""

import ctypes
import json
import mmap
import os
import random
import sys
import tempfile
import time

if any("NumPy's switch off" in argument for argument in sys.argv):
    os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"

import numpy as np
import torch
from workloads import install_if_asked, resident, wait_for_warm_pages

KiB, MiB = 1 << 10, 1 << 20
PATTERNS = {}


def pattern(name):
    return lambda function: PATTERNS.setdefault(name, function)


def left_after_release():
    if "memory" in sys.modules:
        sys.modules["memory"].release()
    else:
        ctypes.CDLL(None).malloc_trim(0)
    return resident("VmRSS")


def dense(nbytes):
    return torch.ones(nbytes, dtype=torch.uint8)


@pattern("A cache for 32,768 tokens, with 16 written")
def _():
    torch.empty(128, 32768, 64)[:, :16].fill_(1)


@pattern("1,000 zeros of 1 MiB, a byte written in each")
def _():
    for zeros in [np.zeros(MiB, np.uint8) for _ in range(1000)]:
        zeros[0] = 1


@pattern("A sparse table, with NumPy's switch off")
def _():
    np.zeros((512, 2 * MiB), np.uint8)[:, 0] = 1


@pattern("Every fourth of 1,600 images kept, then released")
def _():
    _kept = [torch.ones(3, 224, 224) for _ in range(1600)][::4]
    return left_after_release()


@pattern("800 MiB dropped, then as much in bytes objects")
def _():
    dense(800 * MiB)
    _held = [bytes([i]) * (8 * MiB) for i in range(100)]


@pattern("An array resized to 768 MiB in 12 steps")
def _():
    array = np.ones(MiB, np.uint8)
    for step in range(1, 13):
        array.resize(step * 64 * MiB, refcheck=False)


@pattern("Three million arrays of 24 bytes")
def _():
    _held = [np.ones(3) for _ in range(3_000_000)]


@pattern("24 arrays of 1 MiB read together")
def _():
    choices = [np.full(MiB // 8, float(i)) for i in range(24)]
    which = np.resize(np.arange(24), MiB // 8)
    for _ in range(100):
        np.choose(which, choices)


@pattern("48 arrays of 16 KiB read together")
def _():
    choices = [np.full(2048, float(i)) for i in range(48)]
    which = np.resize(np.arange(48), 2048)
    for _ in range(3000):
        np.choose(which, choices)


@pattern("Zeros on dropped memory, then more arrays")
def _():
    [np.ones(MiB, np.uint8) for _ in range(600)]
    _zeros = [np.zeros(MiB, np.uint8) for _ in range(600)]
    _held = [np.ones(MiB, np.uint8) for _ in range(600)]


@pattern("Zeros of 4 KiB to 16 MiB, filled and dropped")
def _():
    rng = random.Random(0)
    for _ in range(5000):
        np.zeros(int(2 ** rng.uniform(12, 24)), np.uint8)[::512] = 1


@pattern("A sparse tensor where a large array was")
def _():
    np.empty(1024 * MiB, np.uint8)
    torch.empty(512, 2 * MiB, dtype=torch.uint8)[:, 0].fill_(1)


@pattern("Every other 20 KB array kept, then released")
def _():
    _kept = [np.ones(2500) for _ in range(40_000)][::2]
    return left_after_release()


@pattern("One in 100 small tensors kept, then released")
def _():
    rng = random.Random(0)
    _kept = [torch.ones(rng.randrange(1, 1000)) for _ in range(300_000)][::100]
    return left_after_release()


@pattern("600 MiB dropped, then a mapped file read")
def _():
    with tempfile.TemporaryFile() as file:
        file.truncate(600 * MiB)
        dense(600 * MiB)
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            mapped[::4096]


@pattern("40 arrays resized in turn to 20 MiB")
def _():
    arrays = [np.ones(1, np.uint8) for _ in range(40)]
    for size in range(256 * KiB, 20 * MiB + 1, 256 * KiB):
        for array in arrays:
            array.resize(size, refcheck=False)


@pattern("500 arrays resized in turn to 800 KB")
def _():
    arrays = [np.ones(1, np.uint8) for _ in range(500)]
    for size in range(4000, 800_001, 4000):
        for array in arrays:
            array.resize(size, refcheck=False)


@pattern("300 sparse arrays of 1 to 3 MiB, each resized")
def _():
    for array in [np.zeros((1 + i % 3) * MiB, np.uint8) for i in range(300)]:
        array.resize(array.size + 4 * KiB, refcheck=False)


@pattern("300 dense arrays of 1 to 3 MiB, each resized")
def _():
    for array in [np.ones((1 + i % 3) * MiB, np.uint8) for i in range(300)]:
        array.resize(array.size + 4 * KiB, refcheck=False)


@pattern("A million arrays of 8 to 2,000 bytes")
def _():
    rng = random.Random(0)
    _held = [np.ones(rng.randrange(1, 250)) for _ in range(1_000_000)]


@pattern("Small and large tensors by turns")
def _():
    for _ in range(3):
        [dense(40_000) for _ in range(10_000)]
        [dense(40 * MiB) for _ in range(10)]


@pattern("Temporaries, sparse caches, then more temporaries")
def _():
    [dense(20 * MiB) for _ in range(30)]
    _caches = [torch.empty(8, 32768, 128)[:, :16].fill_(1) for _ in range(12)]
    [dense(20 * MiB) for _ in range(30)]


@pattern("A sparse tensor the size of a dropped one, then a third")
def _():
    dense(400 * MiB)
    _sparse = torch.empty(400 * MiB, dtype=torch.uint8)
    dense(400 * MiB)


if __name__ == "__main__":
    install_if_asked()
    wait_for_warm_pages()
    before, start = resident("VmRSS"), time.perf_counter()
    left = PATTERNS[sys.argv[1]]()
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "rss": (left or resident("VmHWM")) - before}))
