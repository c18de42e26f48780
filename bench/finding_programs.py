"""The programs that bench/findings.py runs. The first argument names one."""

import ctypes
import gc
import sys
import time


def leak(kind):
    """It piles up 50 MiB or a little more in 2 s, and prints by how much its RSS has grown."""
    import psutil

    if kind == "Arrow":
        import pyarrow

        values = list(range(50_000))
        pyarrow.array(values)
    library = ctypes.CDLL("./native.so")
    make = {
        "dicts": lambda: [{"id": n, "name": f"row {n}"} for n in range(1100)],
        "strings": lambda: [f"a word and its number, {n}" for n in range(3000)],
        "bytes": lambda: b"x" * (270_000 + len(kept)),
        "malloc": lambda: library.work(1000, 264, 1),
        "Arrow": lambda: pyarrow.array(values[:33_000]),
    }[kind]
    kept, process = [], psutil.Process()
    before = process.memory_info().rss
    for _ in range(200):
        kept.append(make())
        time.sleep(0.01)
    print(process.memory_info().rss - before)


def train(remedy):
    import torch
    from torch.utils.checkpoint import checkpoint

    layers = torch.nn.ModuleList(
        torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(8)
    )
    optimizer = torch.optim.SGD(layers.parameters(), 0.01)
    checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=False)  # its imports
    for _ in range(2):
        x = torch.rand(16 if remedy == "smaller_batch" else 32, 128, 256)
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False) if remedy == "checkpointing" else layer(x)
        x.mean().backward()
        optimizer.step(), optimizer.zero_grad()


def load(remedy):
    import torch

    import memory

    rows = ({"id": n, "text": f"sample {n} " * 8, "tokens": [n, n + 1]} for n in range(400_000))
    memory.init()
    items = memory.SharedList(rows) if remedy == "shared_list" else list(rows)
    if remedy == "shared_list":
        gc.freeze()
    options = {"num_workers": 2 if remedy == "fewer_workers" else 4, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(
        items, 1000, shuffle=True, collate_fn=lambda rows: len(repr(rows)), **options
    )
    for _ in range(2):
        for _ in loader:
            time.sleep(0.003)


def search(remedy):
    import numpy

    shards = [numpy.ones((4096, 1024), "f4") for _ in range(50)]
    for _ in range(20):
        max((shard @ numpy.ones(1024, "f4")).max() for shard in shards)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
