"""Runs in the guest, outside any limit: answers each line of JSON on the port with another."""

import json
import os
import select
import signal
import subprocess
import sys
import threading
import time

VERSION = int(sys.argv[1])
ROOT = "/sys/fs/cgroup" if VERSION == 2 else "/sys/fs/cgroup/memory"
CAPTURE = {
    "stdin": subprocess.DEVNULL,
    "stdout": subprocess.PIPE,
    "stderr": subprocess.PIPE,
    "encoding": "utf-8",
    "errors": "replace",
}


def read(path):
    with open(path) as file:
        return file.read()


def write(path, value):
    with open(path, "w") as file:
        file.write(str(value))


def groups(cgroup):
    """The cgroup and its descendants, children first."""
    return [folder for folder, _, _ in os.walk(cgroup, topdown=False)]


def set_limit(cgroup, limit):
    if VERSION == 2:
        write(f"{cgroup}/memory.max", limit)
        write(f"{cgroup}/memory.swap.max", 0)
    else:
        write(f"{cgroup}/memory.limit_in_bytes", limit)
        write(f"{cgroup}/memory.memsw.limit_in_bytes", limit)


def count_oom_kills(cgroup):
    # Only version 2 includes the kills in descendants.
    if VERSION == 2:
        paths = [f"{cgroup}/memory.events"]
    else:
        paths = [f"{group}/memory.oom_control" for group in groups(cgroup)]
    lines = [line.split() for path in paths for line in read(path).splitlines()]
    return sum(int(count) for name, count in lines if name == "oom_kill")


def kill_all(cgroup):
    while pids := [pid for each in groups(cgroup) for pid in read(f"{each}/cgroup.procs").split()]:
        for pid in pids:
            try:
                os.kill(int(pid), signal.SIGKILL)
            except ProcessLookupError:
                continue
        time.sleep(0.01)


def remove(cgroup):
    kill_all(cgroup)
    for group in groups(cgroup):
        # A dying process leaves cgroup.procs a moment before it leaves the cgroup.
        for _ in range(500):
            try:
                os.rmdir(group)
                break
            except OSError:
                time.sleep(0.01)
        else:
            os.rmdir(group)


def shell(text, env, timeout):
    done = subprocess.run(["/bin/sh", "-ec", text], env=env, timeout=timeout, **CAPTURE)
    if done.returncode:
        raise RuntimeError(f"{text!r} exited with {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout


def execute(argv, cgroup, env, timeout):
    # Version 2 allows no process in a cgroup that hands a controller to its children.
    start = f"{cgroup}/command" if os.path.isdir(f"{cgroup}/command") else cgroup
    process = subprocess.Popen(
        argv,
        env=env,
        start_new_session=True,
        preexec_fn=lambda: write(f"{start}/cgroup.procs", 0),
        **CAPTURE,
    )
    ended = os.pidfd_open(process.pid)
    output = []
    # Descendants can hold the pipes open, so their end is not the command's.
    reader = threading.Thread(target=lambda: output.extend(process.communicate()))
    reader.start()
    timed_out = not select.select([ended], [], [], timeout)[0]
    os.close(ended)
    process.kill()
    kill_all(cgroup)
    reader.join()
    return {
        "returncode": process.returncode,
        "stdout": output[0],
        "stderr": output[1],
        "oom_kills": count_oom_kills(cgroup),
        "timed_out": timed_out,
    }


def run(argv, limit, setup, env, timeout):
    cgroup = f"{ROOT}/test-{time.monotonic_ns()}"
    env = {**env, "CGROUP": cgroup}
    os.mkdir(cgroup)
    try:
        if limit is not None:
            set_limit(cgroup, limit)
        if setup:
            shell(setup, env, timeout)
        return execute(argv, cgroup, env, timeout)
    finally:
        remove(cgroup)
        if os.listdir("/dev/shm"):
            subprocess.run(["/usr/bin/find", "/dev/shm", "-mindepth", "1", "-delete"], check=True)


def main():
    (name,) = os.listdir("/sys/class/virtio-ports")
    port = os.open(f"/dev/{name}", os.O_RDWR)
    with open(port) as requests, open(port, "w", closefd=False) as replies:
        print(json.dumps({"result": "ready"}), file=replies, flush=True)
        for line in requests:
            action, arguments = json.loads(line)
            try:
                reply = {"result": {"run": run, "shell": shell}[action](**arguments)}
            except Exception as error:
                reply = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
