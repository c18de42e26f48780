"""The program's reclaimers, and which of them can help a request that has no room."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator

from memory._errors import InvalidTypeError
from memory._native.checks import check_tag_name
from memory._native.handles import Allocation
from memory.allocators.arena import Arena
from memory.allocators.arenas import Arenas
from memory.interface.place import Place
from memory.interface.protocols import Reclaimer


class _Thread(threading.local):
    reclaiming = False


class Reclaimers:
    def __init__(self, arenas: Arenas) -> None:
        self._arenas = arenas
        self._added: dict[object, tuple[Reclaimer, str | None]] = {}
        self._thread = _Thread()

    def add(self, callback: Reclaimer, *, tag: str | None = None) -> Callable[[], None]:
        if not callable(callback):
            raise InvalidTypeError(f"a reclaimer must be callable, got {callback!r}")
        key = object()
        self._added[key] = callback, None if tag is None else check_tag_name(tag)

        def remove() -> None:
            self._added.pop(key, None)

        return remove

    def ask(self, arena: Arena, nbytes: int, replaced: Allocation | None) -> Iterator[None]:
        """Yields after each call. A reclaimer is asked again while it frees what is short."""
        for callback, tag in [] if self._thread.reclaiming else self._added.copy().values():
            while True:
                shortage = _Shortage(self._arenas, arena, nbytes, replaced)
                if not shortage.may_be_eased_by(tag):
                    break
                before = shortage.bytes_in_use()
                self._call(callback, arena.place, nbytes)
                freed = shortage.bytes_in_use() < before
                yield
                if not freed or shortage.is_hopeless():
                    break

    def _call(self, callback: Reclaimer, place: Place, nbytes: int) -> None:
        try:
            self._thread.reclaiming = True
            callback(place, nbytes)
        finally:
            self._thread.reclaiming = False


class _Shortage:
    """What stands in a request's way now: budgets, the place's limit, or the memory itself."""

    def __init__(
        self, arenas: Arenas, arena: Arena, nbytes: int, replaced: Allocation | None
    ) -> None:
        self._arenas, self._arena, self._nbytes = arenas, arena, nbytes
        self._over_limit, self._budgets = arena.ledger.obstacles(nbytes, replaced)

    def may_be_eased_by(self, tag: str | None) -> bool:
        """Only a tag's own blocks make room in its budget. A reclaimer that has named no tag could
        evict another tenant's, unless there is none."""
        if not self._budgets:
            return True
        if tag is not None:
            return tag in self._budgets
        allocated = self._arena.ledger.counter(False).current
        return all(current == allocated for current in self._budgets_in_use())

    def _budgets_in_use(self) -> list[int]:
        return [row[1] for row in self._arena.ledger.tags() if row[0] in self._budgets]

    def bytes_in_use(self) -> int:
        if self._budgets:
            return sum(self._budgets_in_use())
        if self._over_limit or not self._arena.place.is_host:
            return self._arena.bytes_in_use()
        # The host places draw on the same memory, so a free on any of them makes room.
        return sum(each.bytes_in_use() for each in self._arenas.opened() if each.place.is_host)

    def is_hopeless(self) -> bool:
        """Such a request must not cost a reclaimer all that it has."""
        total = self._arenas.devices.info(self._arena.place).total_memory
        caps = (self._arena.ledger.totals()["limit"], total, *self._budgets.values())
        return any(cap is not None and self._nbytes > cap for cap in caps)
