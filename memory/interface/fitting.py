"""Makes every call of a slot alike, however its caller spelled it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from memory._errors import UnsupportedError
from memory._forks import no_fork
from memory._native.checks import check_size
from memory._native.handles import Allocation
from memory.interface.place import Place
from memory.interface.records import Usage
from memory.interface.slots import WITH_KEYWORDS

Slot = Callable[..., Any]


def fitted(name: str, slot: Slot) -> Slot:
    """Our compiled slots stay as they are, since the hot functions call those with no frame."""
    if inspect.isbuiltin(slot) and type(slot.__self__).__module__.startswith("memory._native."):
        return slot
    if name in WITH_KEYWORDS:
        slot = _without_unknown_keywords(name, slot)
    return _FITTERS[name](slot) if name in _FITTERS else slot


@functools.cache
def _keywords(name: str) -> dict[str, object]:
    defaults: dict[str, object] = WITH_KEYWORDS[name].__call__.__kwdefaults__ or {}
    return defaults


def _without_unknown_keywords(name: str, slot: Slot) -> Slot:
    """A slot may leave out a keyword that it has no use for, so releases can add some."""
    try:
        parameters = inspect.signature(slot).parameters
    except ValueError:  # compiled code need not say
        return slot
    unknown = {key: default for key, default in _keywords(name).items() if key not in parameters}
    if not unknown or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return slot

    def call(*args: Any, **options: Any) -> Any:
        for key, default in unknown.items():
            if (value := options.pop(key, default)) != default:
                raise UnsupportedError(f"the slot {name!r} takes no {key!r}, which was {value!r}")
        return slot(*args, **options)

    return call


def _alloc(slot: Slot) -> Slot:
    with no_fork():
        from memory.services.wrapping import as_block

    def alloc(place: Any, nbytes: int, *, stream: Any = None, tag: Any = None) -> Allocation:
        wanted, nbytes = Place.of(place), check_size(nbytes, "nbytes")
        return as_block(slot(place, nbytes, stream=stream, tag=tag), wanted, nbytes, stream)

    return alloc


def _copy(slot: Slot) -> Slot:
    def copy(dst: Any, src: Any, nbytes: int | None = None, **options: Any) -> Any:
        return slot(dst, src, nbytes, **(_keywords("copy") | options))

    return copy


def _current_place(slot: Slot) -> Slot:
    def current_place(place: Any = None) -> Any:
        return slot(place)

    return current_place


_FITTERS: dict[str, Callable[[Slot], Slot]] = {
    "alloc": _alloc,
    "copy": _copy,
    "current_place": _current_place,
    "usage": lambda slot: lambda place: Usage(*slot(place)),
}
