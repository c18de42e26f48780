"""Measuring a job from outside, without the library."""

import contextlib
from pathlib import Path

import psutil

UNRECLAIMABLE = ("Pss_Anon", "Pss_Shmem")


def descendants(pid):
    """Those of `run` are its job, and its keeper, which is left out."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return [each.pid for each in psutil.Process(pid).children(True) if not is_keeper(each)]
    return []


def is_keeper(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(word.endswith("supervisor/keeper.py") for word in process.cmdline())
    return False


def summed(pids, fields):
    """Bytes, over some fields of /proc/PID/smaps_rollup."""
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError):  # it has ended
            lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(row.split()[1]) << 10 for row in lines if row.split(":")[0] in fields)
    return total
