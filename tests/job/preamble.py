"""The start of the job tests' programs. A `Child` is a descendant that runs the code it is sent."""

# ruff: noqa: F401
import json
import multiprocessing
import os
import pathlib
import signal
import subprocess
import sys
import time

import numpy as np

import memory

MiB = 1 << 20


def serve(connection):
    names = dict(globals())
    while (code := connection.recv()) is not None:
        try:
            exec(code, names)
            connection.send(names.pop("answer", None))
        except MemoryError as error:
            connection.send(str(error))


class Child:
    def __init__(self, way):
        self.connection, theirs = multiprocessing.Pipe()
        if way == "subprocess":
            code = (
                "import program, multiprocessing.connection as c; "
                f"program.serve(c.Connection({theirs.fileno()}))"
            )
            command = [sys.executable, "-c", code]
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        else:
            context = multiprocessing.get_context(way)
            self.process = context.Process(target=serve, args=[theirs], daemon=True, name="helper")
            self.process.start()
        theirs.close()
        self.pid = self.process.pid
        self("pass")

    def __call__(self, code):
        self.connection.send(code)
        return self.connection.recv()

    def kill(self):
        self.process.kill()
        (getattr(self.process, "join", None) or self.process.wait)()


def row(pid):
    return next((each for each in memory.job_stats().processes if each.pid == pid), None)


def fits(mebibytes):
    try:
        memory.alloc("cpu", mebibytes * MiB)
    except MemoryError as error:
        assert "the job's limit" in str(error), error
        return False
    return True


def outside(*fields):
    total = 0
    for each in memory.job_stats().processes:
        lines = pathlib.Path(f"/proc/{each.pid}/smaps_rollup").read_text().splitlines()
        total += sum(int(line.split()[1]) << 10 for line in lines if line.split(":")[0] in fields)
    return total


def array_fits(mebibytes):
    try:
        np.empty(mebibytes * MiB, np.uint8)
    except MemoryError as error:
        assert "the job's limit" in str(error), error
        return False
    return True


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


# For `python -c`: its status is 3 if 400 MiB are refused.
ASK = "import numpy, os\ntry: numpy.empty(400 << 20, 'u1')\nexcept MemoryError: os._exit(3)"
