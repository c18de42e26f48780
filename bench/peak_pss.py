"""Samples the memory of its parent's job until a line comes on standard input."""

import contextlib
import json
import os
import select
import sys
from pathlib import Path

import psutil


def field(path, name):
    return 1024 * int(Path(path).read_text().split(f"\n{name}:")[1].split()[0])


job = psutil.Process(os.getppid())
shared_before, pss, whole = field("/proc/meminfo", "Shmem"), 0, 0
print("ready", flush=True)
while not select.select([sys.stdin], [], [], 0.005)[0]:
    total = mapped = 0
    for process in [job, *job.children(recursive=True)]:  # with torch's managers of shared files
        with contextlib.suppress(OSError, IndexError):  # it has ended
            if process.pid != os.getpid():
                text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                total += 1024 * int(text.split("\nPss:")[1].split()[0])
                mapped += 1024 * int(text.split("\nPss_Shmem:")[1].split()[0])
    # PSS misses shared pages that no process has mapped, as torch's are while they are queued.
    shared = field("/proc/meminfo", "Shmem") - shared_before
    pss, whole = max(pss, total), max(whole, total - mapped + shared)
print(json.dumps({"pss": pss, "whole": whole}))
