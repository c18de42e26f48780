"""A second, tiny process beside the supervisor, in the same process group. It runs as a script.

    python -I -S keeper.py COMMAND_PID ADDRESS

It blocks all signals, so those that are pending here went to the whole group. If the supervisor is
killed, it kills the job. Requests are single bytes on standard input: a signal's number, which is
answered with the sender's pid or -1, or one of those below.
"""

import os
import select
import signal
import sys

STOPPING, RESUMED = 200, 201  # the supervisor stops because the command has; it runs again


def main(command: int, address: bytes) -> None:
    supervisor, is_stopped = os.getppid(), False
    children: dict[int, list[bytes]] = {}
    while True:
        if not select.select([0], [], [], 0.05 if is_stopped else 0.25)[0]:
            children = children_of(supervisor) or children
            if is_stopped and stat_of(command)[:1] != [b"T"]:  # it alone has been continued
                os.kill(supervisor, signal.SIGCONT)
        elif not (request := os.read(0, 1)):
            orphans = {pid for pid, start in children.items() if start == started(pid) != []}
            return kill_job({command, *orphans} - {os.getpid()}, address)
        elif request[0] in (STOPPING, RESUMED):
            is_stopped = request[0] == STOPPING and sees_own_namespace()
        else:
            found = signal.sigtimedwait([request[0]], 0)
            os.write(1, b"%d %d\n" % (request[0], found.si_pid if found else -1))


def sees_own_namespace() -> bool:
    """Whether the numbers in /proc are those that `kill` takes."""
    return os.path.realpath("/proc/self") == f"/proc/{os.getpid()}"


def read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def stat_of(pid: int) -> list[bytes]:
    """From its state on."""
    return read(pid, "stat").rpartition(b")")[2].split()


def started(pid: int) -> list[bytes]:
    return stat_of(pid)[19:20]


def children_of(pid: int) -> dict[int, list[bytes]]:
    """With their start times. Among the supervisor's are the job's orphans."""
    numbers = read(pid, f"task/{pid}/children").split() if sees_own_namespace() else []
    return {int(each): started(int(each)) for each in numbers}


def send(pids: set[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            continue


def kill_job(new: set[int], address: bytes) -> None:
    """They are stopped first, so that none forks or is orphaned during the search. The newest
    orphans are known only by the job's address in their environment."""
    job: set[int] = set()
    while new:
        send(new, signal.SIGSTOP)
        job |= new
        names = os.listdir("/proc") if sees_own_namespace() else []
        new = {
            pid
            for pid in {int(name) for name in names if name.isdecimal()} - job
            if int((stat_of(pid)[1:] or [b"0"])[0]) in job or address in read(pid, "environ")
        }
    send(job, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2].encode())
