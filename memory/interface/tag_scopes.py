"""A tag as a decorator, which a module may apply at import, before there is a table."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import EllipsisType
from typing import Any, Self, TypeVar, cast

from memory import _torch_private
from memory._errors import InvalidTypeError
from memory._native.checks import check_tag_name
from memory._native.signals import Undo
from memory.interface.options import limits_by_place
from memory.interface.place import Place
from memory.interface.signals import Scope
from memory.interface.sizes import Budget, Size, parse_size
from memory.interface.table import utils

F = TypeVar("F", bound=Callable[..., Any])
Limits = dict[Place | None, Size | None]  # the key None stands for every place
OpenScope = Callable[[str], AbstractContextManager[object]]

# The limits that were given before init, which the next table takes over.
early_limits: dict[str, Limits] = {}


def parse_budget(limit: Budget) -> Limits:
    """A share of a device can be worked out only for a place that is named."""
    if not isinstance(limit, Mapping):
        return {} if limit is None else {None: parse_size(limit, "limit")}
    limits = limits_by_place(limit)
    if (everywhere := limits.get(None)) is not None:
        limits[None] = parse_size(everywhere, "limit")
    return limits


class EarlyTag(Scope["EarlyTag"]):
    """What `tag` gives before init. It asks the table only when it is opened."""

    def __init__(self, name: str, limit: Budget | EllipsisType) -> None:
        self._name = check_tag_name(name)
        self._scope: AbstractContextManager[object] | None = None
        if limit is not ...:
            early_limits[self._name] = parse_budget(limit)

    def __call__(self, function: F) -> F:
        return decorated(function, self._name, _from_table)

    def _open(self, undo: Undo) -> Self:
        self._scope = self._scope or _from_table(self._name)
        undo.enter(self._scope)
        return self

    def __repr__(self) -> str:
        return f"<Tag {self._name!r}>"


def _from_table(name: str) -> AbstractContextManager[object]:
    scope: AbstractContextManager[object] = utils.tag(name, ...)
    return scope


def decorated(function: F, name: str, open_scope: OpenScope) -> F:
    """`function`, with the tag open whenever it runs."""
    if isinstance(function, staticmethod | classmethod):
        return cast(F, type(function)(decorated(function.__func__, name, open_scope)))
    if not callable(function) or isinstance(function, type):
        raise InvalidTypeError(f"a tag decorates a function, got {function!r}")

    def plain(*args: Any, **kwargs: Any) -> Any:
        with _opened(open_scope, name):
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with open_scope(name):
            return await function(*args, **kwargs)

    # A generator shares its context with its consumer, so the tag closes at each yield.
    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)
        resume, passed = inner.send, [None]
        while True:
            try:
                with open_scope(name):
                    passed.append(resume(passed.pop()))
            except StopIteration as end:
                return end.value
            try:
                resume, passed = inner.send, [(yield passed.pop())]
            except BaseException as error:
                resume, passed = inner.throw, [cast(Any, error)]

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        resume, passed = inner.asend, [None]
        while True:
            try:
                with open_scope(name):
                    passed.append(await resume(passed.pop()))
            except StopAsyncIteration:
                return
            try:
                resume, passed = inner.asend, [(yield passed.pop())]
            except BaseException as error:
                resume, passed = inner.athrow, [cast(Any, error)]

    wrapper: Callable[..., Any] = plain
    if inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    return cast(F, functools.wraps(function)(wrapper))


def _opened(open_scope: OpenScope, name: str) -> AbstractContextManager[object]:
    return open_scope(name)


def _opened_when_compiling(open_scope: OpenScope, name: str) -> AbstractContextManager[object]:
    return nullcontext() if _torch_private.compiles_one_graph() else open_scope(name)


_torch_private.compile_as(_opened, _opened_when_compiling)
