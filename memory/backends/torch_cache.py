"""torch's caching allocator of one kind of device: its figures, its cache and its cap."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

from memory._errors import UnsupportedError
from memory.interface.signals import restarted
from memory.interface.threads import ProcessLock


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
        self._outside: dict[int, int] = {}  # bytes under the limit that are not torch's, by address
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
        return self._cache.stat(self._index, "reserved", False) + nbytes <= limit - sum(
            self._outside.values()
        )

    @restarted
    def set_outside(self, address: int, nbytes: int) -> None:
        with self._lock():
            self._outside[address] = nbytes
            if not nbytes:
                del self._outside[address]
            self._apply(may_empty_cache=False)

    def _apply(self, may_empty_cache: bool) -> bool:
        if (self._limit is None and self._fraction is None) or self._pid != os.getpid():
            return False
        module, index = self._cache.module, self._index
        found = module.get_per_process_memory_fraction(index)
        if self._fraction is None or not math.isclose(found, self._fraction, abs_tol=1e-9):
            self._programs_fraction = found
        total = module.get_device_properties(index).total_memory
        room = (
            math.inf if self._limit is None else max(self._limit - sum(self._outside.values()), 0)
        )
        fraction = min((room + 0.5) / total, self._programs_fraction)
        module.set_per_process_memory_fraction(fraction, index)
        self._fraction = None if self._limit is None else fraction
        if may_empty_cache and self._cache.stat(index, "reserved", False) > room:
            self._cache.empty(index)  # torch checks only when it has to grow
        return fraction < self._programs_fraction
