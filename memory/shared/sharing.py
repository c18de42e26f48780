"""This process's `shared` and `disk`, and the references that carry their blocks to another."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import time
from typing import TYPE_CHECKING, NamedTuple, cast

from memory._errors import StateError
from memory._forks import no_fork
from memory._native.handles import Allocation
from memory._native.leases import Lease
from memory._native.ledger import Ledger
from memory._native.pool import Pool
from memory._native.shared import SharedPool
from memory._native.signals import Ignoring
from memory.allocators.facade import Facade, standard_facade
from memory.backends.reuse import ReusePolicy
from memory.interface.place import DISK, SHARED, Place
from memory.shared import queued_handles
from memory.shared.disk import DiskBackend
from memory.shared.open_files import OpenFile
from memory.shared.place import SharedBackend
from memory.shared.shared_strategy import SharedStrategy

if TYPE_CHECKING:
    from multiprocessing.resource_sharer import DupFd

_PR_GET_DUMPABLE = 3
_WHY_NOT_SENT = {
    errno.EBADF: "the program has closed its file",
    errno.EOVERFLOW: "262,144 messages about its process's blocks have not been read yet",
}


def pool_of(facade: Facade, place: Place = SHARED) -> SharedPool:
    return cast(SharedStrategy, facade.arenas.get(place).strategy).shared_pool


def receiver(place: Place) -> SharedPool:
    """A process's arguments arrive before its code can call init(), and it need never call it."""
    facade = standard_facade()
    return _uncounted_receiver(place) if facade is None else pool_of(facade, place)


@functools.cache
def _uncounted_receiver(place: Place) -> SharedPool:
    """It has no memory of its own to give."""
    backend = DiskBackend() if place is DISK else SharedBackend()
    ledger = Ledger(str(place), True, True, backend.is_on_disk)
    made = SharedPool(Pool(ledger, place, backend, None, ReusePolicy(place=place)))
    made.before_free = queued_handles.keep_if_queued
    return made


class Route(NamedTuple):
    """How a receiver gets at the sender's file."""

    place: Place
    file: OpenFile
    copy: DupFd | None  # for a sender whose /proc entry is closed, as it is after setuid()


Ticket = tuple[int, ...]
Reference = tuple[Ticket, Route]


def send(lease: Lease) -> Reference:
    """It holds the block until it is received, or until this process ends."""
    lease.wait_for_streams()
    try:
        ticket, descriptor = lease.owner.send()
    except OSError as error:
        why = _WHY_NOT_SENT.get(error.errno or 0, str(error))
        raise StateError(f"a shared block cannot be sent: {why}") from None
    route = _route(os.getpid(), ticket[0], descriptor, lease.source.place)
    if _libc().prctl(_PR_GET_DUMPABLE) != 1:
        with no_fork():
            from multiprocessing import reduction

        route = route._replace(copy=cast("DupFd", reduction.DupFd(descriptor)))
    return ticket, route


def receive(ticket: Ticket, route: Route, may_be_sent: bool = True) -> Allocation:
    """A block that is not to be sent on needs no descriptor, once its owner has ended."""
    pool = receiver(route.place)
    try:
        if route.copy is None and (block := pool.receive(ticket, may_be_sent)) is not None:
            return block
        with route.file.reached(None if route.copy is None else route.copy.detach()) as descriptor:
            return cast(Allocation, pool.receive(ticket, may_be_sent, descriptor))
    except (OSError, EOFError) as error:
        number = getattr(error, "errno", None)
        if number in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        if route.file.pid != str(os.getpid()) and _has_ended(route.file.pid):
            why = "it ended before its message was read"
        elif number in (errno.ESTALE, errno.ENOENT):
            why = "its message has been read before"
        elif number == errno.EUSERS:
            why = "1,023 other processes hold its blocks already"
        else:
            why = f"{error}. Both must run on one machine, as one user, and see the same /proc"
        text = f"a shared block of process {route.file.pid} cannot be had: {why}"
        raise StateError(text) from None


@functools.cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


@functools.lru_cache(maxsize=64)
def _route(pid: int, token: int, descriptor: int, place: Place) -> Route:
    """One object for all the blocks of a file, so that a message has it once."""
    return Route(place, OpenFile.of(descriptor), None)


def _has_ended(pid: str) -> bool:
    """A dying process closes its files first. Waiting lets a DataLoader see and report its end."""
    with no_fork():
        import psutil

    with Ignoring(psutil.NoSuchProcess):
        for _ in range(100):
            with Ignoring(psutil.AccessDenied):
                process = psutil.Process(int(pid))
                if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1:
                    return True
            time.sleep(0.005)
        return False
    return True
