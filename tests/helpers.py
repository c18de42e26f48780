import contextlib
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import threading
import time
from pathlib import Path

import pytest
import warm

import memory

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
ROOT = Path(__file__).parent.parent
SAMPLES = Path(__file__).parent / "samples"
COMMAND = shutil.which("device-memory", path=sysconfig.get_path("scripts"))
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# A sanitizer brings its own malloc and shadow memory, which spoil figures read from the system.
unsanitized = pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="reads the system's figures")


def needs_program(obstacle):
    """Skips the test if there is one, but in CI, which installs all programs."""
    if obstacle:
        (pytest.fail if "TEST_NEEDS_PROGRAMS" in os.environ else pytest.skip)(obstacle)


def allocated(place="cpu"):
    return memory.stat_current("allocated", place)


def reserved(place="cpu"):
    return memory.stat_current("reserved", place)


def verify_pools():
    """Walks all blocks of each place in use."""
    for arena in memory.allocator_facade().arenas.opened():
        arena.ledger.verify()


def pattern(nbytes, seed=0):
    return random.Random(seed).randbytes(nbytes)


def filled(place, data, **options):
    block = memory.alloc(place, len(data), **options)
    memory.copy(block, data)
    return block


def read(handle):
    data = bytearray(handle.nbytes)
    memory.copy(data, handle)
    return bytes(data)


def python(*arguments, env=None, timeout=180, through=(), loaded=None, **options):
    """A child process, which finds the package wherever this one did.

    `loaded` names a module that is slow to import, and may as well be there when it starts.
    """
    found_in = Path(memory.__file__).parent.parent
    paths = os.pathsep.join([str(found_in), str(ROOT / "tests")])
    if Path.cwd() == ROOT:  # whose own copy would come first, and not be a sanitizer's
        options.setdefault("cwd", found_in)
    arguments = list(map(str, arguments))
    is_plain = not through and options.keys() <= {"cwd"}
    is_plain &= all(name.startswith(warm.READ_LATER) for name in env or {})
    env = os.environ | {"PYTHONPATH": paths} | (env or {})
    if is_plain and (loaded or warm.begins_with_torch(arguments)):
        return warm.run(arguments, loaded or "torch", env, timeout, **options)
    command = [*through, sys.executable, *arguments]
    return subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=timeout, **options
    )


def child(code, **options):
    """Runs code that could crash or hang. It must succeed, and say nothing on standard error."""
    result = python("-c", textwrap.dedent(code), **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.strip()


def together(*functions, expected=()):
    """Calls each on a thread of its own, at once. An exception is a result only if `expected`."""
    results, barrier = [None] * len(functions), threading.Barrier(len(functions))
    errors = []

    def run(position):
        barrier.wait()
        try:
            results[position] = functions[position]()
        except expected as error:
            results[position] = error
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(i,), daemon=True) for i in range(len(functions))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()
    if errors:
        raise errors[0]
    return results


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def status(field):
    """Bytes, from /proc/self/status."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * KiB for line in lines if line.startswith(field))


def mapping_flags(address):
    inside = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if "-" in first:
            low, high = (int(part, 16) for part in first.split("-"))
            inside = low <= address < high
        elif inside and first == "VmFlags:":
            return set(rest)
    raise LookupError(address)


def python_frames(call):
    """The Python functions that run beneath a lambda, once it has been warmed up."""
    call(), call()
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return names[1:]


def shared_files(pid="self"):
    """The bytes that have pages, for each file of the shared place that a process has open."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:device-memory" in os.readlink(link):
                found.append(link.stat().st_blocks * 512)
    return found


def in_own_mounts(setup, code):
    """Runs code like `child`, after shell commands whose mounts no other process sees."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this system does not allow a mount namespace")
    return child(code, through=[*unshare, "sh", "-ec", f'{setup}; exec "$@"', "sh"])
