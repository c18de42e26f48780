"""Fills the small disk in $SMALL through the place `disk` and by spilling. It must get errors."""

import os
import sys

import numpy as np

import memory

MiB = 1 << 20
folder = os.environ["SMALL"]
memory.init(disk_dir=folder, spill=folder, job_limit="80MiB")
memory.install(torch=False)


def refusal(call):
    try:
        call()
    except memory.OutOfMemoryError as error:
        return str(error)
    sys.exit(f"{call} was not refused")


def crowd_out():
    """Another program takes the room that we leave."""
    with open(f"{folder}/other", "wb", buffering=0) as file:
        try:
            while file.write(bytes(64 << 10)):
                pass
        except OSError:
            pass
        assert file.tell() > MiB


def take_all(make):
    held = []
    assert folder in refusal(lambda: held.extend(iter(make, None)))
    crowd_out()
    for each in held:
        memoryview(each[0])[::4096] = b"x" * (3 * 256 + 1)
    return held


blocks = take_all(lambda: [memory.alloc("disk", 3 * MiB + 1).view()])
assert len(blocks) > 5
if not os.fork():
    blocks.clear()
    os._exit(0)
assert os.wait()[1] == 0
blocks.clear()
memory.release()
os.remove(f"{folder}/other")

arrays = take_all(lambda: [np.empty(3 * MiB + 1, np.uint8)])
assert memory.job_stats().spill.current > 30 * MiB
assert folder in refusal(os.fork)
print("refused")
