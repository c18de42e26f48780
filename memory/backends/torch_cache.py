"""torch's caching allocator of one kind of device: its figures, its cache and its cap."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

from memory._errors import UnsupportedError
from memory._native.signals import Ignoring
from memory.interface.signals import LiveObjects, restarted
from memory.interface.threads import ProcessLock

# How torch's allocator sizes its segments.
_LARGEST_SMALL, _GRANULE, _LEAST_LARGE, _MEDIUM_SEGMENT = 1 << 20, 2 << 20, 10 << 20, 20 << 20


@contextlib.contextmanager
def asking(kind: str, what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, RuntimeError) as error:
        raise UnsupportedError(f"{what} is unsupported on {kind}: {error}") from error


class TorchCache:
    def __init__(self, backend: Any, module: Any) -> None:
        self.backend, self.module = backend, module
        self._caps: dict[int, TorchCap] = {}

    def name(self) -> str:
        return "native"

    def records_streams(self) -> bool:
        """Whether `Tensor.record_stream` works on what it allocates."""
        return self.name() in ("native", "cudaMallocAsync")

    def usable_strategy(self, wanted: str) -> str:
        return wanted

    def can_be_tracked(self) -> bool:
        """Whether the tracker shim can follow it. It raises for a reason that the user can mend."""
        if (name := self.name()) != "native":
            raise UnsupportedError(
                f"install(devices=True) needs torch's own caching allocator on "
                f"{self.backend.kind}, which has {name!r}"
            )
        return bool(self.backend.vendor.is_built())

    def seems_to_have_devices(self) -> bool:
        """As far as can be told without starting the driver."""
        return True

    def cap(self, index: int) -> TorchCap:
        return self._caps.setdefault(index, TorchCap(self, index))

    def stat(self, index: int, stat: str, peak: bool) -> int:
        """Its "allocated" or "reserved" bytes."""
        with asking(self.backend.kind, f"the {'peak of the ' if peak else ''}stat torch_{stat}"):
            return int(self.backend.vendor.stat(self.module, index, stat, peak))

    def largest_request(self, index: int, free: int, ours: int, allowed: int) -> int:
        """What one request could get, with `free` on the device and `ours` in our own cache.

        Anything from `allowed` up will do for an answer.
        """
        held = self.stat(index, "reserved", False)
        room = min(free, self._most_reserved(index) - held) + ours
        if room < allowed + _MEDIUM_SEGMENT and held > self.stat(index, "allocated", False):
            room += self._releasable(index)
        room = max(room - room % _GRANULE, 0)
        # Below that, torch takes a medium segment for all but a small request.
        return room if room >= _LEAST_LARGE else min(room, _LARGEST_SMALL)

    def _most_reserved(self, index: int) -> int:
        """By its cap: ours, or the program's."""
        fraction = 1.0
        with Ignoring(AttributeError, RuntimeError, TypeError):
            fraction = self.module.get_per_process_memory_fraction(index)
        total = self.backend.info(index).total_memory
        return int(fraction * total) if total and fraction < 1 else 1 << 63

    def _releasable(self, index: int) -> int:
        """The part of its cache that `empty` would let go."""
        cached = self.stat(index, "reserved", False) - self.stat(index, "allocated", False)
        with Ignoring(AttributeError, KeyError, RuntimeError):
            cached -= self.module.memory_stats(index)["inactive_split_bytes.all.current"]
        return cached

    def reset_peaks(self, index: int) -> None:
        if self.backend.is_initialized():
            self.module.reset_peak_memory_stats(index)

    def empty(self, index: int) -> int:
        """Gives the bytes that it let go."""
        if not self.backend.started(index) or self.backend.capturing():
            return 0
        try:
            before = self.stat(index, "reserved", False)
            with self.backend.use_device(index):
                self.module.empty_cache()
            return max(before - self.stat(index, "reserved", False), 0)
        except UnsupportedError:
            getattr(self.module, "empty_cache", lambda: None)()
            return 0


class TorchCap:
    """torch's one means is a fraction of the device, which caps the bytes that it reserves."""

    def __init__(self, cache: TorchCache, index: int) -> None:
        self._cache, self._index = cache, index
        self._lock = ProcessLock()  # guards the fields below
        self._limit: int | None = None
        self.outside: LiveObjects[Any] = LiveObjects()  # ranges, whose pages count under it too
        self._fraction: float | None = None  # the last that we set
        self._programs_fraction = 1.0
        self._pid = os.getpid()  # a forked child cannot use the device

    def set(self, limit: int | None) -> bool:
        """Says whether the limit is now what holds torch back. torch's driver must be running."""
        with self._lock():
            self._limit = limit
            return self._apply(may_empty_cache=True)

    def has_room_for(self, nbytes: int) -> bool:
        """Beside all of torch's segments, whose gaps it would go on filling unchecked."""
        if (limit := self._limit) is None:
            return True
        return self._cache.stat(self._index, "reserved", False) + nbytes <= self._left_by_outside(
            limit
        )

    def _left_by_outside(self, limit: int) -> int:
        return max(limit - sum(int(each.committed) for each in self.outside), 0)

    @restarted
    def follow_outside(self) -> None:
        if self._limit is not None:
            with self._lock():
                self._apply(may_empty_cache=False)

    def _apply(self, may_empty_cache: bool) -> bool:
        if (self._limit is None and self._fraction is None) or self._pid != os.getpid():
            return False
        module, index = self._cache.module, self._index
        found = module.get_per_process_memory_fraction(index)
        if self._fraction is None or not math.isclose(found, self._fraction, abs_tol=1e-9):
            self._programs_fraction = found
        total = module.get_device_properties(index).total_memory
        room = math.inf if self._limit is None else self._left_by_outside(self._limit)
        fraction = min((room + 0.5) / total, self._programs_fraction)
        module.set_per_process_memory_fraction(fraction, index)
        self._fraction = None if self._limit is None else fraction
        if may_empty_cache and self._cache.stat(index, "reserved", False) > room:
            self._cache.empty(index)  # torch checks only when it has to grow
        return fraction < self._programs_fraction
