"""install(loaders=True): DataLoader workers send their batches through the shared place.

torch has no registration point for what its workers do, so the function that they run is wrapped.
All else happens inside a worker, and the program's own queues are left as they are.
"""

from __future__ import annotations

import errno
import pickle
import time
import warnings
from typing import Any

import attrs

from memory import _patches, _torch_private
from memory._forks import no_fork
from memory._native.job import name_process
from memory._native.signals import Ignoring
from memory.allocators.facade import standard_facade
from memory.interface.options import Options
from memory.loader.batches import BatchPickler, take_over_collation
from memory.loader.worker_blocks import WorkerBlocks, obstacle_to_sharing
from memory.shared import reductions, sharing


def switch(on: bool) -> None:
    """For the workers that start from now on."""
    if on:
        _patches.WORKER_LOOP.apply(_WorkerLoop())
    else:
        _patches.WORKER_LOOP.remove()


@attrs.frozen
class _WorkerLoop:
    options: Options | None = None  # the parent's, in a worker that was not forked

    def __reduce__(self) -> tuple[Any, ...]:
        facade = standard_facade()
        return _WorkerLoop, (facade and facade.arenas.options,)

    def __call__(
        self,
        original: Any,
        kind: Any,
        dataset: Any,
        indices: Any,
        results: Any,
        done: Any,
        *rest: Any,
    ) -> None:
        with no_fork():
            from multiprocessing.synchronize import Event  # absent from a Python without semaphores

        name_process("loader worker")
        if type(done) is Event:
            done = _DoneEvent(done)
        if not isinstance(results, _BatchQueue) and _can_share():
            reductions.enable()
            reductions.exit_wait.wanted = False  # a loader drops the batches that it has not read
            blocks = WorkerBlocks(self.options, indices.empty)
            take_over_collation(blocks)
            results = _BatchQueue(results, blocks)
        original(kind, dataset, indices, results, done, *rest)


def _can_share() -> bool:
    error = obstacle_to_sharing()
    if error is not None and error.errno != errno.EFBIG:  # which the program has asked for
        warnings.warn(f"this DataLoader's batches go torch's way: {error}", RuntimeWarning, 1)
    return error is None


class _DoneEvent:
    """The loader's signal to stop, read without its lock. A worker reads it for every batch, and
    one that was killed with the lock held would leave the loader waiting for it for ever."""

    def __init__(self, event: Any) -> None:
        self._event = event

    def __getattr__(self, name: str) -> Any:
        return getattr(self._event, name)

    def is_set(self) -> bool:
        flag, lock = self._event._flag, self._event._cond._lock
        # The loader lowers the flag for an instant to read it, with the lock held. The wait has a
        # bound since the loader may have been killed in that instant.
        for _ in range(1000):
            if flag.get_value():
                return True
            if not lock._semlock._is_zero():
                break
            time.sleep(0.005)
        return bool(flag.get_value())


@attrs.frozen
class _Pickled:
    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


class _BatchQueue:
    """A worker's result queue. It pickles a batch at once, since a failure in the queue's own
    thread would lose the batch, and leave the loader waiting for it."""

    def __init__(self, queue: Any, blocks: WorkerBlocks) -> None:
        self._queue, self._blocks = queue, blocks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def put(self, item: tuple[Any, Any]) -> None:
        index, batch = item
        pickler = BatchPickler(self._blocks)
        try:
            result = _Pickled(pickler.pickle(batch))
            self._blocks.note_batch(pickler.sent)
        except Exception:
            result = _torch_private.worker_failure()
            for reference in pickler.sent:
                with Ignoring(Exception):
                    sharing.receive(*reference)  # which ends the message's hold
        self._queue.put((index, result))
