"""install(devices=True): ordinary tensors on CUDA, ROCm and XPU count in their place's ledger."""

from __future__ import annotations

import bisect
import ctypes
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from memory import _torch_private
from memory._errors import UnsupportedError
from memory._forks import no_fork
from memory._native import hooks as native
from memory._native.record import Capture
from memory._native.signals import is_interrupt
from memory.allocators.arena import Arena
from memory.allocators.arenas import Arenas
from memory.backends.devices import torch_cache
from memory.interface import kinds
from memory.interface.backend import Backend
from memory.interface.place import Place
from memory.interface.threads import ProcessLock


class DeviceTensors:
    """The counting waits until torch starts its driver, which this never does."""

    def __init__(self, arenas: Arenas) -> None:
        self._arenas = arenas
        self._lock = ProcessLock()
        self._backend: Backend | None = None
        self._trackers: dict[Arena, native.Tracker] = {}
        self._wanted = self._counting = False

    def prepare(self) -> None:
        """Raises if it cannot be done. With no such device there is nothing to do."""
        with no_fork():
            from memory._shims import shim

        for kind in (kind for kind in kinds.BUILT_IN if kind not in kinds.HOST):
            backend = self._arenas.devices.backend(kind)
            if (cache := torch_cache(backend)) and cache.can_be_tracked():
                if cache.seems_to_have_devices():  # or else it is built if the driver does start
                    shim.load(shim.TRACKER)
                self._backend = backend

    def switch(self, on: bool) -> None:
        self._wanted = on
        if self._backend is not None and on != self._counting:
            if on:
                _torch_private.when_started(self._backend.kind, self._start_or_warn)
            else:
                self._stop()

    def _start_or_warn(self) -> None:
        try:
            self._start()
        except Exception as error:  # it would fail the program's own first use of the device
            self._stop()
            if is_interrupt(error):
                raise
            warnings.warn(f"ordinary device tensors are not counted: {error}", RuntimeWarning, 1)

    def _start(self) -> None:
        with self._lock():
            if (backend := self._backend) is None or self._counting or not self._wanted:
                return
            backend._torch.cache.can_be_tracked()  # the program may have changed it since
            _attach()
            self._counting = True
            for index in range(backend.device_count()):
                arena = self._arenas.get(Place(backend.kind, index))
                if arena not in self._trackers:
                    self._trackers[arena] = native.Tracker(arena.ledger, index)
                self._trackers[arena].start()
            segments = _torch_private.allocator_segments(backend.kind)
            for arena, tracker in self._trackers.items():
                tracker.seed(_ordinary_blocks(arena, segments))
                arena.cap_torch(True)

    def _stop(self) -> None:
        with self._lock():
            for arena, tracker in self._trackers.items():
                tracker.stop()
                arena.cap_torch(False)
            self._counting = False


@functools.cache
def _attach() -> None:
    with no_fork():
        from memory._shims import shim

    attach = shim.load(shim.TRACKER).dm_attach
    attach.argtypes, attach.restype = [ctypes.c_void_p], ctypes.c_void_p
    if not (share_tags := attach(native.tracker_api_address())):
        raise UnsupportedError("torch's allocator refused to report its work")
    native.share_tags_through(share_tags)


def _ordinary_blocks(arena: Arena, segments: list[dict[str, Any]]) -> Iterator[tuple[int, ...]]:
    """torch's live blocks, but for those that hold memory which is counted already."""
    ours = sorted(row[4] for row in Capture([arena.ledger]).blocks())
    for segment in segments:
        start = segment["address"]
        for block in segment["blocks"] if segment["device"] == arena.index else ():
            end = start + block["size"]
            is_ours = bisect.bisect_left(ours, start) != bisect.bisect_left(ours, end)
            if block["state"] == "active_allocated" and not is_ours:
                yield start, block["requested_size"], segment["stream"]
            start = end
