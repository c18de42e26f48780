"""A pool for each stream of a place, which goes when its stream does."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import attrs

from memory._native.ledger import Ledger
from memory._native.pages import Pages
from memory._native.pool import Pool
from memory.backends import pending
from memory.backends.devices import all_streams
from memory.backends.host import as_host
from memory.backends.reuse import ReusePolicy
from memory.interface.backend import Backend
from memory.interface.place import Place
from memory.interface.signals import destructor
from memory.interface.streams import Stream, outlives_its_work, queues_work


@attrs.define(eq=False)
class PlaceParts:
    """What all the pools of a place have in common."""

    place: Place
    backend: Backend
    ledger: Ledger
    _labels: dict[weakref.ref[Stream], int] = attrs.Factory(dict)
    _next_label: itertools.count[int] = attrs.Factory(itertools.count)

    def label(self, stream: Stream | None) -> int:
        """A stream's number in traces: the driver's handle if it has one, as in torch's."""
        if (handle := getattr(stream, "_label", None)) is not None:
            return int(handle)
        if stream is None:
            return 0
        if (key := weakref.ref(stream)) not in self._labels:
            self._labels.setdefault(weakref.ref(stream, self._labels.pop), next(self._next_label))
        return self._labels[key]


@attrs.define(eq=False)
class StreamPools:
    """On the host places the one stream is None. With no `pages`, the pools only adopt."""

    _parts: PlaceParts
    _pages: Callable[[Stream | None], Pages] | None = None
    _caches: bool = False
    _debug: bool = False
    _waits_for_own_stream: bool = False
    _unmaps: bool = False
    _closed: bool = attrs.field(default=False, init=False)
    _pools: dict[weakref.ref[Stream] | None, Pool] = attrs.field(factory=dict, init=False)

    def get(self, stream: Stream | None) -> Pool:
        pool = self._pools.get(None if stream is None else weakref.ref(stream))
        if pool is None:
            key = None if stream is None else weakref.ref(stream, self._drop)
            pool = self._pools.setdefault(key, self._open(stream))
            if self._closed:
                _close(stream, pool)
        return pool

    def items(self) -> list[tuple[Stream | None, Pool]]:
        return [(None if key is None else key(), pool) for key, pool in self._pools.copy().items()]

    def close(self) -> None:
        self._closed = True
        for stream, pool in self.items():
            _close(stream, pool)

    @destructor
    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        """A pool that is dropped frees its cache, but cannot wait for its stream by itself."""
        if not finalizing() and not getattr(self, "_closed", True):
            for stream, pool in self.items():
                if pool.is_fenced:
                    _close(stream, pool)

    def _open(self, stream: Stream | None) -> Pool:
        parts, index = self._parts, self._parts.place.index or 0
        host = as_host(parts.backend)
        reuse = ReusePolicy(
            place=parts.place,
            waits_for_own_stream=self._waits_for_own_stream and queues_work(stream),
            export_streams=host.export_streams if host else None,
            all_streams=all_streams(parts.backend, index) if self._unmaps else None,
            keeps_stream=self._caches and stream is not None and not outlives_its_work(stream),
        )
        return Pool(
            parts.ledger,
            parts.place,
            parts.backend,
            None if self._pages is None else self._pages(stream),
            reuse,
            caches=self._caches,
            label=parts.label(stream),
            stream_id=getattr(stream, "_id", None),
            debug=self._debug,
        )

    @destructor
    def _drop(self, key: weakref.ref[Stream], finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing() and (pool := self._pools.get(key)) is not None:
            _close(None, pool)
            self._pools.pop(key, None)


def _close(stream: Stream | None, pool: Pool) -> None:
    """A stream that has gone had no work left."""
    pool.close()
    if pool.is_fenced:
        fence = pool.last_fence()
        if stream is not None:
            pending.hold(stream, fence, pool.place)
