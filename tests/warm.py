"""Child processes that start as forks of one that has imported torch, which saves seconds each."""

import ast
import atexit
import functools
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

# Nothing reads these while torch loads, so a fork may have values of its own.
READ_LATER = ("DEVICE_MEMORY_", "CXX", "TEST_", "PYTEST_CURRENT_TEST")


def begins_with_torch(arguments):
    """Whether the program imports torch before it runs anything, or imports anything of ours."""
    if arguments[0] == "-c":
        source = arguments[1]
    elif arguments[0].endswith(".py") and os.path.isabs(arguments[0]):
        source = Path(arguments[0]).read_bytes()
    else:
        return False
    for statement in ast.parse(source).body:
        match statement:
            case ast.Expr(ast.Constant()):
                packages = []
            case ast.Import(names):
                packages = [each.name.partition(".")[0] for each in names]
            case ast.ImportFrom(module):
                packages = [module.partition(".")[0]]
            case _:
                return False
        for package in packages:
            if package not in {*sys.stdlib_module_names, "numpy", "pytest"}:
                return package == "torch"
    return False


def run(arguments, loaded, env, timeout, cwd=None):
    """As `subprocess.run` of Python, in which the module `loaded` has been imported."""
    at_start = frozenset(item for item in env.items() if not item[0].startswith(READ_LATER))
    request = json.dumps([arguments, env, os.path.abspath(cwd or ".")]).encode()
    server = _Server(loaded, at_start)  # held, since another thread's may be the one that is cached
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        with theirs:
            files = [theirs.fileno(), out.fileno(), err.fileno()]
            socket.send_fds(server.requests, [request], files)
        pid = int(ours.recv(32))
        ours.settimeout(timeout)
        try:
            status = int(ours.recv(32))
        except TimeoutError:
            os.kill(pid, signal.SIGKILL)
            raise subprocess.TimeoutExpired(arguments, timeout) from None
        out.seek(0), err.seek(0)
        return subprocess.CompletedProcess(arguments, status, out.read(), err.read())


@functools.lru_cache(maxsize=3)
class _Server:
    def __init__(self, loaded, env):
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-c", f"exec(__import__('warm').serve({loaded!r}))"]
        with theirs:
            process = subprocess.Popen(command, stdin=theirs, env=dict(env), cwd="/")
        weakref.finalize(self, _stop, os.getpid(), self.requests, process)


def _stop(owner, requests, process):
    requests.close()
    if os.getpid() == owner:
        process.kill(), process.wait()


def serve(loaded):
    """Returns only in a fork, with the code that it is to run."""
    gc.disable()
    importlib.import_module(loaded)
    gc.freeze()
    gc.enable()
    if "triton" in sys.modules:  # which complains at exit of objects that were never collected
        atexit.register(gc.unfreeze)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=0) as requests:
        while True:
            request, files, *_ = socket.recv_fds(requests, 1 << 20, 3)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in files:
                os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    reply, out, err = files
    if pid := os.fork():
        try:
            os.write(reply, b"%d" % pid)
            os.write(reply, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)  # standard input
    os.dup2(out, 1), os.dup2(err, 2)
    for descriptor in files:
        os.close(descriptor)
    return _become(*json.loads(request))


def _become(arguments, env, cwd):
    os.environ.update(env)
    os.chdir(cwd)
    first, *rest = arguments
    if first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        return compile(rest[0], "<string>", "exec")
    if first == "-m":
        sys.argv[:], sys.path[0] = [first, *rest[1:]], cwd
        return f"__import__('runpy')._run_module_as_main({rest[0]!r})"
    sys.argv[:], sys.path[0] = arguments, os.path.dirname(first)
    sys.modules["__main__"].__file__ = first
    return compile(Path(first).read_bytes(), first, "exec")
