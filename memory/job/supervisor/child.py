"""The command as a child, which behaves to the outside as if no supervisor stood in between.

It stays in the supervisor's process group, so the terminal and `killpg` reach it by themselves.
Only the signals that were sent to the supervisor alone are passed on: keeper.py tells which.
"""

from __future__ import annotations

import errno
import os
import resource
import select
import signal
import sys
import warnings
from collections.abc import Callable, Collection
from typing import NoReturn

from memory._native.signals import Ignoring
from memory.job.supervisor import keeper
from memory.job.supervisor.command import Command

_ALL = signal.valid_signals()
_FROM_THE_KERNEL = 0x80  # SI_KERNEL
_OF_A_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
_OF_A_TERMINAL |= {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def fill_standard_descriptors() -> None:
    """So that no file of ours gets one of their numbers. For the command they stay closed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def original_environment() -> dict[str, str]:
    """Python sets LC_CTYPE for itself in the C locale."""
    environment = dict(os.environ)
    with Ignoring(OSError), open("/proc/self/environ", "rb") as file:
        given = [each for each in file.read().split(b"\0") if each.startswith(b"LC_CTYPE=")]
        environment.pop("LC_CTYPE", None)
        if given:
            environment["LC_CTYPE"] = os.fsdecode(given[0].partition(b"=")[2])
    return environment


class Child:
    def __init__(
        self, command: Command, environment: dict[str, str], address: str, kept: Collection[int]
    ) -> None:
        """From now on this process takes its signals in `wait`. Of the descriptors that it was
        given it holds only standard error and `kept`, so a pipe ends when the command's does."""
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL)
        ignored_children = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
        wait, go = os.pipe()  # the command must not run before it has a keeper
        with warnings.catch_warnings(action="ignore"):  # the watch's thread is safe in a fork
            self.pid = os.fork()
        if not self.pid:
            os.close(go)
            if not os.read(wait, 1):
                os._exit(1)
            self._become(command, environment, ignored_children)
        _close_inherited({2, *kept})
        self.keeper = 0
        with Ignoring(OSError):  # as under a limit on processes
            self._start_keeper(address)
        os.write(go, b"!")
        os.close(go)
        os.close(wait)

    def _become(self, command: Command, environment: dict[str, str], ignores: bool) -> NoReturn:
        status = 126
        try:
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python has set to be ignored
                signal.signal(number, signal.SIG_DFL)
            if ignores:
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            try:
                os.execve(command.path, command.argv, environment)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                os.execve("/bin/sh", ["sh", command.path, *command.argv[1:]], environment)
        except OSError as error:
            status = 127 if error.errno == errno.ENOENT else 126
            os.write(2, f"memory: cannot run {command.path!r}: {error.strerror}\n".encode())
        finally:
            os._exit(status)

    def _start_keeper(self, address: str) -> None:
        (theirs, self._requests), (self._replies, its) = os.pipe(), os.pipe()
        argv = [sys.executable, "-I", "-S", keeper.__file__, str(self.pid), address]
        actions: list[tuple[object, ...]] = [
            (os.POSIX_SPAWN_DUP2, theirs, 0),
            (os.POSIX_SPAWN_DUP2, its, 1),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        ]
        try:
            self.keeper = os.posix_spawn(argv[0], argv, os.environ, file_actions=actions)
        finally:
            os.close(theirs)
            os.close(its)

    def wait(self, now_and_then: Callable[[], None]) -> int:
        """Gives its status, as `waitpid` does. Orphans are reaped on the way."""
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            if pid == self.pid and os.WIFSTOPPED(status):
                self._stop_too(os.WSTOPSIG(status))
            elif pid == self.pid:
                self._dismiss_keeper()
                return status
            elif pid and pid == self.keeper and not os.WIFSTOPPED(status):
                self.keeper = 0
            elif not pid:
                now_and_then()
                # An interrupted wait, as by a stop, can give a record with no signal in it.
                if (found := signal.sigtimedwait(_ALL, 0.25)) and found.si_signo in _ALL:
                    self._pass_on(found)

    def _pass_on(self, found: signal.struct_siginfo) -> None:
        number, sender = found.si_signo, found.si_pid
        if number == signal.SIGCHLD or (sender and sender in (os.getpid(), self.keeper)):
            return
        went_to_group = self._keepers_sender(number) == sender
        if found.si_code == _FROM_THE_KERNEL and number in _OF_A_TERMINAL:
            return
        with Ignoring(OSError):
            if not went_to_group or os.getpgid(self.pid) != os.getpgrp():
                os.kill(self.pid, number)

    def _tell_keeper(self, request: int) -> bool:
        with Ignoring(OSError):
            return bool(self.keeper and os.write(self._requests, bytes([request])))
        return False

    def _keepers_sender(self, number: int) -> int | None:
        """Who has sent the keeper this signal too, if anyone."""
        is_asked = self._tell_keeper(number)
        while is_asked and select.select([self._replies], [], [], 2)[0]:
            replies = os.read(self._replies, 4096).split()
            if not replies or int(replies[-2]) == number:  # an earlier answer may have come late
                return int(replies[-1]) if replies else None
        return None

    def _stop_too(self, number: int) -> None:
        """So that a shell sees its job stop. It returns when either has been continued."""
        if found := signal.sigtimedwait([number], 0):  # the same one, if it went to the group
            self._keepers_sender(found.si_signo)
        if not self._tell_keeper(keeper.STOPPING) and number == signal.SIGSTOP:
            return  # nobody might continue us
        signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])
        self._tell_keeper(keeper.RESUMED)

    def _dismiss_keeper(self) -> None:
        if self.keeper:
            os.kill(self.keeper, signal.SIGKILL)
            os.waitpid(self.keeper, 0)

    def allow_interruption(self) -> None:
        """For what may take long once the command has ended."""
        while signal.sigtimedwait(_ENDING, 0):
            pass
        signal.pthread_sigmask(signal.SIG_UNBLOCK, set(_ENDING) - self._mask)


def _close_inherited(kept: set[int]) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    numbers = [0, 1]
    with Ignoring(OSError):
        numbers = list(map(int, os.listdir("/proc/self/fd")))
    for descriptor in set(numbers) - kept:
        with Ignoring(OSError):
            if descriptor < 2:
                os.dup2(nothing, descriptor, inheritable=False)
            elif os.get_inheritable(descriptor):
                os.close(descriptor)
    os.close(nothing)


def end_likewise(status: int) -> NoReturn:
    """Process 1 cannot die of its own signal, and gives the number that a shell would."""
    if not os.WIFSIGNALED(status):
        os._exit(os.WEXITSTATUS(status))
    number = os.WTERMSIG(status)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's dump
    with Ignoring(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    os._exit(128 + number)
