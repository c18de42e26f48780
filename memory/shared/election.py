"""A lock on a name among one user's processes, which a kill releases and which leaves no file.

The holder listens on an abstract socket. The others connect to it, and wait for it to close. No
data is ever taken from one, since any user can bind any name.
"""

from __future__ import annotations

import errno
import os
import select
import socket
import struct
import time
import weakref

from memory._errors import StateError
from memory._forks import no_fork
from memory._native.signals import Ignoring

_ADDRESSES = 8  # for a name. The next serves where another user has taken one.
_PATIENCE = 1.0  # seconds for an address that can be neither bound nor reached
_HANDOVER = 10.0  # seconds for those who have waited to take the result
_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Turn:
    """Closing it lets the others go on."""

    def __init__(self, end: socket.socket, is_holder: bool) -> None:
        self._end, self.is_holder = end, is_holder

    def hand_over(self) -> None:
        """Wakes those who wait, and stays until they are done: this process may end at once."""
        waiting = []
        try:
            with Ignoring(OSError):  # once there is none, or no descriptor for it
                while True:
                    with no_fork():
                        _open.add(other := self._end.accept()[0])
                    waiting.append(other)
            ours = [each for each in waiting if _is_own_users(each)]
            for each in ours:
                with Ignoring(OSError):
                    each.shutdown(socket.SHUT_WR)
            deadline = time.monotonic() + _HANDOVER
            for each in ours:
                _wait_for_end(each, max(deadline - time.monotonic(), 0))
        finally:
            for each in waiting:
                each.close()

    def close(self) -> None:
        self._end.close()


def take_turn(key: str) -> Turn:
    """Takes the lock, or else waits until its holder has finished, failed or died."""
    for number in range(_ADDRESSES):
        address, deadline = f"\0{key}-{os.geteuid()}-{number}", time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            with no_fork():
                _open.add(end := socket.socket(socket.AF_UNIX))
            try:
                end.setblocking(False)
                if _binds(end, address):
                    return Turn(end, True)
                if end.connect_ex(address):
                    time.sleep(0.005)
                elif _is_own_users(end):
                    _wait_for_end(end, None)
                    return Turn(end, False)
                else:
                    deadline = 0
            except BaseException:
                end.close()
                raise
            end.close()
    raise StateError(f"other users' processes have taken all the sockets named {key}")


def _binds(end: socket.socket, address: str) -> bool:
    try:
        end.bind(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    end.listen(socket.SOMAXCONN)
    return True


def _is_own_users(end: socket.socket) -> bool:
    _, user, _ = struct.unpack("3I", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def _wait_for_end(end: socket.socket, seconds: float | None) -> None:
    poll = select.poll()
    poll.register(end, select.POLLIN)
    poll.poll(None if seconds is None else 1000 * seconds)


def _close_in_child() -> None:
    """Or the fork of a builder that was killed would keep the others waiting."""
    for each in list(_open):
        each.close()


os.register_at_fork(after_in_child=_close_in_child)
