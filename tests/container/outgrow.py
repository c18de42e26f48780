"""Plain programs that hold more than their container: `outgrow.py NAME MEBIBYTES`.

Each prints a checksum, and for its phases the bytes that the guest's disk read and wrote.
"""

import json
import os
import sys
import zlib
from pathlib import Path

import numpy as np

MiB = 1 << 20
phases = {}


def disk_bytes():
    os.sync()
    fields = Path("/sys/block/vda/stat").read_text().split()
    return np.array([int(fields[2]), int(fields[6])]) * 512


def phase(name, work):
    if "COUNT_DISK" not in os.environ:
        return work()
    before = disk_bytes()
    result = work()
    phases[name] = dict(zip(("read", "written"), (disk_bytes() - before).tolist(), strict=True))
    return result


def checksum(arrays):
    total = 0
    for each in arrays:
        total = zlib.crc32(each, total)
    return total


def embeddings(nbytes):
    """Integers, so that the result does not depend on the processor."""
    width, rows = 256, 1024  # of a block of 2 MiB
    base = np.arange(rows * width).reshape(rows, width) % 251
    table = np.empty((nbytes // base.nbytes * rows, width), np.int64)
    blocks = [table[start : start + rows] for start in range(0, len(table), rows)]

    def fill():
        for number, block in enumerate(blocks):
            block[:] = base + number % 17

    def search():
        return [int((block ^ base[7]).sum(axis=1).max()) for block in blocks]

    phase("fill", fill)
    best = phase("pass", search)
    phases["live"] = phases["temporaries"] = table.nbytes
    return checksum([np.array(best)])


def weights(nbytes):
    import torch

    def load(seed):
        layer = torch.arange(MiB, dtype=torch.float32) % 1021
        return {f"layer.{n}": layer + n + seed for n in range(nbytes // 2 // layer.nbytes)}

    first, second = phase("fill", lambda: (load(1), load(2)))
    phases["live"] = 2 * sum(each.nbytes for each in first.values())
    merged = {name: ((first[name] + second[name]) / 2).bfloat16() for name in first}
    return checksum(each.view(torch.int16).numpy() for each in merged.values())


def adam(nbytes):
    import torch

    torch.set_num_threads(1)
    layers = [torch.full((MiB,), n / 8, requires_grad=True) for n in range(nbytes // (16 * MiB))]
    optimizer = torch.optim.Adam(layers, lr=0.5, betas=(0.5, 0.75))
    loader = torch.utils.data.DataLoader(torch.arange(1.0, 9.0), batch_size=4, num_workers=2)
    for batch in loader:
        optimizer.zero_grad()
        for layer in layers:
            (layer * batch.sum()).sum().backward()
        optimizer.step()
    return checksum(each.detach().numpy() for each in layers)


def forked(nbytes):
    """A parent and its fork each overwrite all that they have."""
    held = [np.full(MiB // 4, number) for number in range(nbytes // (2 * MiB))]
    ready, go = os.pipe()
    if is_child := not os.fork():
        os.read(ready, 1)
    for each in held:
        each += 100 if is_child else 200
    if is_child:
        os._exit(any(each[-1] != number + 100 for number, each in enumerate(held)))
    os.write(go, b"x")
    return [os.wait()[1], sum(int(each[-1]) for each in held)]


if __name__ == "__main__":
    result = globals()[sys.argv[1]](int(sys.argv[2]) * MiB)
    print(json.dumps({"result": result, **phases}))
