"""Runs in the sandbox: 200 MiB that are written and 100 that are not, with four idle forks."""

import json
import os

import numpy as np

import memory

MiB = 1 << 20


def fits(nbytes):
    try:
        np.ones(nbytes, np.uint8)
    except MemoryError:
        return False
    return True


held = np.ones(200 * MiB, np.uint8), np.empty(100 * MiB, np.uint8)
wait, go = os.pipe()
for _ in range(4):
    if not os.fork():
        os.close(go), os.read(wait, 1), os._exit(0)
job = memory.job_stats()
found = {"used": job.used, "processes": len(job.processes)}
print(json.dumps(found | {"fits": [fits(150 * MiB), fits(350 * MiB)]}))
