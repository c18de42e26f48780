"""The memory of one place: its ledger, its strategy, and its limit."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable

import attrs

from memory._errors import OutOfMemoryError, UnsupportedError, out_of_memory
from memory._native.handles import Allocation
from memory._native.ledger import Ledger, correct_last_cause
from memory._native.signals import Ignoring
from memory.allocators.direct_strategy import DirectStrategy
from memory.allocators.pool_strategy import PoolStrategy
from memory.allocators.strategy import Strategy
from memory.allocators.stream_pools import PlaceParts, StreamPools
from memory.allocators.torch_strategy import TorchStrategy
from memory.backends import pending
from memory.backends.devices import index_reader, torch_cache
from memory.backends.host import as_host
from memory.interface.backend import Backend
from memory.interface.options import Settings
from memory.interface.place import Place, PlaceLike
from memory.interface.sizes import Size, format_size, parse_size
from memory.interface.streams import Stream
from memory.interface.threads import may_reclaim

_CLASSES: tuple[type[Strategy], ...] = (PoolStrategy, DirectStrategy, TorchStrategy)
STRATEGIES = {each.name: each for each in _CLASSES}
# Those of `run --limit`. The program can raise them, but not unnoticed.
operator_limits: dict[Place, int] = {}


class Arena:
    """`attempt` gives None when there is no room. The facade decides what to do about that."""

    def __init__(self, place: Place, backend: Backend, settings: Settings) -> None:
        self.place, self.backend, self.index = place, backend, place.index or 0
        self.host, self.torch_cache = as_host(backend), torch_cache(backend)
        is_on_disk = bool(self.host and self.host.is_on_disk)
        self.is_in_ram = place.is_host and not is_on_disk
        is_shared = bool(self.host and self.host.is_shared)
        self.ledger = Ledger(str(place), place.is_host, is_shared, is_on_disk)
        self.claimed = False  # by install() or a device's context, which count as use
        self._parts = PlaceParts(place, backend, self.ledger)
        # These count the address ranges of Buffers with `max_nbytes`.
        self.reserving = StreamPools(self._parts, waits_for_own_stream=True, unmaps=True)
        self.page_size = 1  # theirs, once there has been one
        self._caps_torch = False
        self._start(settings)
        self.set_limit(settings.limit)

    def _start(self, settings: Settings) -> None:
        self.settings = settings
        make = STRATEGIES[settings.strategy]
        if self.host:
            self.host.apply_settings(settings)
            make = self.host.own_strategy or make
        self.strategy = make(self._parts, settings)
        self.strategy.activate()

    def configure(self, settings: Settings) -> None:
        """Live blocks stay valid and counted, in the strategy that made them."""
        if settings.limit != self.settings.limit:
            self.set_limit(settings.limit)
            self.settings = attrs.evolve(self.settings, limit=settings.limit)
        if settings != self.settings:
            self.strategy.close()
            self._start(settings)

    @property
    def in_use(self) -> bool:
        return self.claimed or self.ledger.has_served()

    def index_reader_for(self, spelling: PlaceLike) -> Callable[[], int] | None:
        """What gives the current device, if that is what a caller's spelling of the place means."""
        return index_reader(self.backend) if Place.of(spelling).index is None else None

    def attempt(self, nbytes: int, stream: Stream | None) -> Allocation | None:
        """One try, by this place's strategy. `stream` is None on the host places."""
        if not nbytes:
            return self.strategy.adopting.get(stream).adopt(None, 0, 0, stream)
        pending.poll()
        return self.strategy.allocate(nbytes, stream)

    def let_go(self) -> None:
        """Of blocks that are held only for work that is queued. All that can help against a cap."""
        pending.drain(self.place, math.inf)
        self.strategy.collect()

    def release(self, seconds: float) -> int:
        """It waits this long at most for what is behind streams now."""
        reserved, deadline = self.ledger.counter(True), time.monotonic() + seconds
        before = reserved.current
        pending.drain(self.place, deadline)
        self.strategy.collect()
        self.strategy.purge()
        pending.drain(self.place, deadline)
        self.strategy.unfreed.try_again()
        self.strategy.unfreed.free_postponed()
        if self.host:
            self.host.trim()
        # Our segments may have gone into torch's cache, so the two figures overlap.
        from_torch = self.torch_cache.empty(self.index) if self.torch_cache else 0
        return max(before - reserved.current, from_torch)

    def set_limit(self, limit: Size | None) -> None:
        if limit is not None:
            limit = parse_size(limit, "limit", self.total_memory)
        self._warn_if_lifted(limit)
        self.ledger.set_limit(limit)
        if limit is not None:
            self.strategy.purge(max(self.ledger.totals()["reserved"] - limit, 0))
            self.strategy.unfreed.free_postponed()
        if self._caps_torch:
            self.cap_torch(True)

    def _warn_if_lifted(self, limit: int | None) -> None:
        given = operator_limits.get(self.place)
        if given is not None and (limit is None or limit > given):
            now = "no limit" if limit is None else f"a limit of {format_size(limit)}"
            warnings.warn(
                f"this program has replaced the {format_size(given)} of `run --limit` on "
                f"{self.place} with {now}; --job-limit cannot be lifted from inside",
                RuntimeWarning,
                stacklevel=5,
            )

    def total_memory(self) -> int:
        known = self.torch_cache and self.backend.info(self.index).total_memory  # makes no context
        return known or self.backend.usage(self.index).total

    def _torch_figures(self) -> list[int]:
        if self.torch_cache is None:
            raise UnsupportedError(f"torch keeps no figures for {self.place}")
        return [
            self.torch_cache.stat(self.index, stat, False) for stat in ("allocated", "reserved")
        ]

    def bytes_in_use(self) -> int:
        """Ours, and torch's own where it counts them."""
        ours = self.ledger.counter(False).current
        with Ignoring(UnsupportedError):
            ours += self._torch_figures()[0]
        return ours

    def cap_torch(self, on: bool) -> None:
        """Whether the limit holds for torch's own tensors too."""
        self._caps_torch = on
        limit = self.ledger.totals()["limit"] if on else None
        if self.torch_cache:
            self.ledger.note_torch_cap(self.torch_cache.cap(self.index).set(limit))

    def leave_cache_to_parent(self) -> None:
        """In a forked child."""
        if self.host and self.host.shares_pages_with_children:
            self.strategy.abandon()
            self._start(self.settings)

    def refusal(
        self,
        nbytes: int,
        stream: Stream | None,
        replaced: Allocation | None = None,
        final: bool = True,
    ) -> OutOfMemoryError:
        """One that is not final is not counted, and serves only for `last_oom`."""
        pool, free = self.strategy.adopting.get(stream), None
        if not (final and may_reclaim.get()) and not pool.admits(nbytes, replaced):
            cause, message = pool.refuse(nbytes, None, replaced, final)  # asking the device is slow
            return out_of_memory(message, cause)
        with Ignoring(Exception):  # the error matters more than these figures
            free = self.backend.usage(self.index).free
        cause, message = pool.refuse(nbytes, free, replaced, final)
        if cause != "limit" and self.host:
            message += self.host.explain_shortage()
        if cause != "limit" and pending.holds_memory_of(self.place, self.backend):
            message += " Freed memory still waits for a stream that is paused or failing."
        with Ignoring(Exception):
            used, held = self._torch_figures()
            message += f" In all, torch has allocated {used} bytes and reserved {held}."
            if cause == "device" and free is not None and free < nbytes <= free + held - used:
                correct_last_cause(cause := "fragmentation")
                message += " Its cache would be enough, but for fragmentation."
        return out_of_memory(message, cause)

    def close(self) -> None:
        self._warn_if_lifted(None)
        self.ledger.set_limit(None)
        self.strategy.close()
        self.strategy.unfreed.free_postponed()
