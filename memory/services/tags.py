"""Tags: names that allocations are charged to. The scopes themselves are native."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import EllipsisType
from typing import Any, Self, TypeVar

from memory._native import tags as native
from memory.interface.sizes import Size, parse_size
from memory.interface.tag_scopes import decorated, early_limits
from memory.interface.threads import open_tags

F = TypeVar("F", bound=Callable[..., Any])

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

    def __init__(self) -> None:
        self._limits: dict[str, int] = {}

    def take_over_early_limits(self) -> None:
        while early_limits:
            self._set(*early_limits.popitem())

    def tag(self, name: str, limit: Size | EllipsisType | None = ...) -> Tag:
        scope = Tag(name)
        if limit is not ...:
            self._set(scope.name, None if limit is None else parse_size(limit, "limit"))
        return scope

    def _set(self, name: str, nbytes: int | None) -> None:
        if nbytes is None:
            self._limits.pop(name, None)
        else:
            self._limits[name] = nbytes
        native.set_tag_limit(name, nbytes)

    def switch(self, on: bool) -> None:
        for name, limit in self._limits.copy().items():
            native.set_tag_limit(name, limit if on else None)
