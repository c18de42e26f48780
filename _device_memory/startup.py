"""Runs as every Python starts, through device-memory.pth. Outside a job it leaves nothing behind.

It imports only what Python has loaded by now, since any other name may be one of the program's.
"""

import os
import sys

VARIABLE = "_DEVICE_MEMORY_JOB"
RECORDS = "record"  # a word in it
SUPERVISOR = b"device-memory"  # the name that `run` gives its process


def start() -> None:
    if jobs := find_jobs():
        from _device_memory import joining

        joining.wait_for_imports(jobs if RECORDS in os.environ.get(VARIABLE, "").split() else [])
    else:
        del sys.modules[__name__], sys.modules["_device_memory"]


def find_jobs() -> list[tuple[int, ...]]:
    """The addresses of the jobs around this process, from the outermost.

    An address is the founder's pid and start time, and its thread and descriptor if they are known.
    The variable may have been dropped on the way here, so the ancestors are looked at too.
    """
    found: dict[tuple[int, ...], tuple[int, ...]] = {
        (pid, started): (0, -1) for pid, name, started in ancestors() if name == SUPERVISOR
    }
    for word in os.environ.get(VARIABLE, "").split():
        fields = word.split(".")
        if len(fields) == 4 and all(each.isdecimal() and len(each) < 19 for each in fields):
            pid, started, thread, descriptor = map(int, fields)
            if max(pid, thread, descriptor) < 1 << 31:
                found[pid, started] = thread, descriptor
    return [key + found[key] for key in sorted(found, key=lambda key: key[::-1])]


def ancestors() -> list[tuple[int, bytes, int]]:
    """The pid, name and start time of each, from the parent up."""
    found: list[tuple[int, bytes, int]] = []
    folder = "self"
    try:
        while folder != "0" and len(found) < 1000:
            file = os.open(f"/proc/{folder}/stat", os.O_RDONLY)
            try:
                head, _, rest = os.read(file, 1024).rpartition(b")")
            finally:
                os.close(file)
            pid, _, name = head.partition(b" (")
            fields = rest.split()
            found.append((int(pid), name, int(fields[19])))
            folder = fields[1].decode()
    except (OSError, ValueError, IndexError):
        pass
    return found[1:]
