"""Where a DataLoader's worker gets its shared blocks, and when it waits for one."""

from __future__ import annotations

import errno
import functools
import os
import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from memory._lifecycle import init_unasked
from memory._native.handles import Allocation
from memory._native.leases import Lease
from memory._native.shared import SharedPool, check_sharing
from memory.allocators.facade import Facade, standard_facade
from memory.interface.options import JOB_LEVELS, Options
from memory.interface.place import SHARED
from memory.shared import sharing
from memory.shared.spilled_storages import place_with_room

_IDLE_SECONDS = 1  # a worker that has made no batch for this long is not what holds the job up
_SMALLEST_WAITED_FOR = 1 << 20
_WAIT_PER_BYTE = 0.005 / (1 << 20)  # a few times what new pages cost
_MOST_WAIT = 0.5
_HANDOVER = 0.02  # from a loader's next request until its loop drops the batch before


def obstacle_to_sharing() -> OSError | None:
    try:
        check_sharing()
    except OSError as error:
        return error
    # All batches in flight are in one file, where torch would have a smaller one for each tensor.
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < 64 << 30:
        return OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    return None


class WorkerBlocks:
    """A worker that has two batches out and no further request is ahead of the loop, which is about
    to drop the older one. Waiting for that block costs the loop nothing, and spares a third."""

    def __init__(self, options: Options | None, has_no_request: Callable[[], bool]) -> None:
        self._options, self._has_no_request = options, has_no_request
        self._batches: list[Sequence[sharing.Reference]] = [(), ()]  # the last two that were sent
        self.batches_sent = 0
        self._waits = True  # until that fails, as it does for a loop that keeps its batches

    @functools.cached_property
    def can_share(self) -> bool:
        """Asked late, since the worker's own code may have confined it, as by chroot."""
        return obstacle_to_sharing() is None and self._facade is not None

    @functools.cached_property
    def _facade(self) -> Facade | None:
        """Found late, since the worker's own code may call init(), or put in a table of its own."""
        levels: dict[str, Any] = dict.fromkeys(JOB_LEVELS)
        options = attrs.evolve(self._options or Options(), job=False, spill=None, **levels)
        init_unasked(**attrs.asdict(options, recurse=False))
        return standard_facade()

    @functools.cached_property
    def _pool(self) -> SharedPool:
        assert self._facade is not None
        pool = sharing.pool_of(self._facade)
        if (seconds := self._facade.arenas.options.idle_seconds) is not None:
            pool.set_idle_seconds(min(seconds, _IDLE_SECONDS))
        return pool

    def note_batch(self, sent: Sequence[sharing.Reference]) -> None:
        self._batches = [self._batches[1], sent]
        self.batches_sent += 1

    def take(self, nbytes: int) -> Lease:
        block = self._wait_for_cached(nbytes) if nbytes >= _SMALLEST_WAITED_FOR else None
        place = SHARED if block else place_with_room(nbytes, lasts=False)
        if block is None and place is SHARED:
            block = self._pool.take(nbytes)
        if block is None:  # the facade makes room, or raises
            assert self._facade is not None
            block = self._facade.allocate(self._facade.arenas.get(place), nbytes, None, None)
        lease = block._lease()
        lease.is_batch = True
        return lease

    def _wait_for_cached(self, nbytes: int) -> Allocation | None:
        if block := self._pool.take_cached(nbytes):
            self._waits = True
            return block
        if not (self._waits and self._has_no_request()):
            return None
        deadline = time.monotonic() + min(nbytes * _WAIT_PER_BYTE, _MOST_WAIT)
        while block is None and all(map(self._is_out, self._batches)):
            if not self._has_no_request():
                deadline = min(deadline, time.monotonic() + _HANDOVER)
            if time.monotonic() > deadline:
                self._waits = False
                break
            time.sleep(0.0005)
            block = self._pool.take_cached(nbytes)
        return block

    def _is_out(self, batch: Sequence[sharing.Reference]) -> bool:
        return bool(batch) and all(self._pool.is_held(ticket) for ticket, _ in batch)
