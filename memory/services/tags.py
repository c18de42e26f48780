"""Tags: names that allocations are charged to. The scopes themselves are native."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import EllipsisType
from typing import Any, Self, TypeVar

from memory._native import tags as native
from memory.allocators.arena import Arena
from memory.allocators.arenas import Arenas
from memory.interface.options import setting_for
from memory.interface.place import Place
from memory.interface.sizes import Budget, parse_size
from memory.interface.tag_scopes import Limits, decorated, early_limits, parse_budget
from memory.interface.threads import open_tags

F = TypeVar("F", bound=Callable[..., Any])
_UNLIMITED = 2**64 - 1

native.keep_tags_in(open_tags)


class Tag(native.TagScope):
    if sys.version_info >= (3, 14):

        def __enter__(self, enter: Any = native.TagScope.__enter__) -> Self:
            """Handlers run as a compiled one returns, and `with` would then never leave it."""
            try:
                enter(self)
            except BaseException:
                self.__exit__()
                raise
            return self

    def __call__(self, function: F) -> F:
        return decorated(function, self.name, Tag)


def tagged(name: str | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if name is None else Tag(name)


class Budgets:
    """The limits that one table has put on tags, which are themselves process-wide."""

    def __init__(self, arenas: Arenas) -> None:
        self._arenas = arenas
        self._limits: dict[str, int] = {}  # those that hold on every place
        # Those that name places, each with what keeps its name from being forgotten.
        self._by_place: dict[str, tuple[native.TagName, Limits]] = {}
        arenas.on_open = self._apply_all

    def take_over_early_limits(self) -> None:
        while early_limits:
            self._set(*early_limits.popitem())

    def tag(self, name: str, limit: Budget | EllipsisType = ...) -> Tag:
        scope = Tag(name)
        if limit is not ...:
            self._set(scope.name, parse_budget(limit))
        return scope

    def _set(self, name: str, limits: Limits) -> None:
        named: Limits = {place: size for place, size in limits.items() if place is not None}
        if named or name in self._by_place:
            with self._arenas.lock():
                tag = native.tag_named(name)
                for arena, nbytes in [(each, _on(each, named)) for each in self._arenas.opened()]:
                    arena.ledger.set_budget(tag, nbytes)
                self._by_place[name] = tag, named
                if not named:
                    del self._by_place[name]
        if isinstance(everywhere := limits.get(None), int):
            self._limits[name] = everywhere
        else:
            self._limits.pop(name, None)
        native.set_tag_limit(name, self._limits.get(name))

    def _apply_all(self, arena: Arena) -> None:
        for tag, limits in self._by_place.values():
            arena.ledger.set_budget(tag, _on(arena, limits))

    def switch(self, on: bool) -> None:
        for name, limit in self._limits.copy().items():
            native.set_tag_limit(name, limit if on else None)
        for tag, limits in self._by_place.copy().values():
            for arena in self._arenas.opened():
                arena.ledger.set_budget(tag, _on(arena, limits) if on else None)


def _on(arena: Arena, limits: Limits) -> int | None:
    """None if they do not name its place."""
    if not limits.keys() & {arena.place, Place(arena.place.kind)}:
        return None
    size = setting_for(limits, arena.place)
    return _UNLIMITED if size is None else parse_size(size, "limit", arena.total_memory)
