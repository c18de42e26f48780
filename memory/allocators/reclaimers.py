"""The program's reclaimers, and which of them can help a request that has no room."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator

from memory._errors import InvalidTypeError
from memory._native.checks import check_tag_name
from memory._native.handles import Allocation
from memory._native.ledger import KeptRefusal
from memory._native.signals import Ignoring
from memory.allocators.arena import Arena
from memory.allocators.arenas import Arenas
from memory.interface.protocols import Reclaimer
from memory.interface.streams import Stream


class _Thread(threading.local):
    reclaiming = False


class Reclaimers:
    def __init__(self) -> None:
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

    def ask(self, look: Callable[[], Shortage]) -> Iterator[None]:
        """Yields after each call. A reclaimer is asked again while it frees what is short."""
        for callback, tag in [] if self._thread.reclaiming else self._added.copy().values():
            while (shortage := look()).may_be_eased_by(tag):
                before = shortage.bytes_in_use()
                self._call(callback, shortage)
                freed = shortage.bytes_in_use() < before
                yield
                if not freed or shortage.is_hopeless():  # only a higher limit can help that
                    break

    def _call(self, callback: Reclaimer, shortage: Shortage) -> None:
        try:
            self._thread.reclaiming = True
            with KeptRefusal():
                shortage.foresee_refusal()
                callback(shortage.arena.place, shortage.nbytes)
        finally:
            self._thread.reclaiming = False


class Shortage:
    """What stands in a request's way now: budgets, the place's limit, or the memory itself."""

    def __init__(
        self,
        arenas: Arenas,
        arena: Arena,
        nbytes: int,
        stream: Stream | None,
        replaced: Allocation | None,
    ) -> None:
        self._arenas, self.arena, self.nbytes = arenas, arena, nbytes
        self._stream, self._replaced = stream, replaced
        self._over_limit, self._budgets = arena.ledger.obstacles(nbytes, replaced)
        self.is_capped = self._over_limit or bool(self._budgets)

    def foresee_refusal(self) -> None:
        self.arena.refusal(self.nbytes, self._stream, self._replaced, final=False)

    def may_be_eased_by(self, tag: str | None) -> bool:
        """Only a tag's own blocks make room in its budget. A reclaimer that has named no tag could
        evict another tenant's, unless there is none."""
        if not self._budgets:
            return True
        if tag is not None:
            return tag in self._budgets
        allocated = self.arena.ledger.counter(False).current
        return all(current == allocated for current in self._budgets_in_use())

    def _budgets_in_use(self) -> list[int]:
        return [row[1] for row in self.arena.ledger.tags() if row[0] in self._budgets]

    def bytes_in_use(self) -> int:
        if self._budgets:
            return sum(self._budgets_in_use())
        if self._over_limit or not self.arena.is_in_ram:
            return self.arena.bytes_in_use()
        # These places draw on the same memory, so a free on any of them makes room.
        return sum(each.bytes_in_use() for each in self._arenas.opened() if each.is_in_ram)

    def is_hopeless(self) -> bool:
        """Whether it would not fit even alone, so that freeing anything would be in vain."""
        total = None
        with Ignoring(Exception):  # the request's own outcome matters more
            total = self._arenas.devices.info(self.arena.place).total_memory
        caps = (self.arena.ledger.totals()["limit"], total, *self._budgets.values())
        return any(cap is not None and self.nbytes > cap for cap in caps)
