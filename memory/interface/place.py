"""Place: where memory lives."""

from __future__ import annotations

import functools
import operator
import re
import sys
from typing import TYPE_CHECKING, Any, ForwardRef, NoReturn, TypeAlias, Union, final

from memory._errors import InvalidTypeError, PlaceError
from memory.interface import kinds

_MOST_DEVICES = 256
_TEXT = re.compile(r"([^:\s]+)(?::([0-9]{1,9}))?")
_interned: dict[tuple[str, int | None], Place] = {}


@final
class Place:
    """A kind of device and its index. No index means the current device of that kind.

    Places are interned: `Place.of(" GPU:1 ") is Place("cuda", 1)`.
    """

    __slots__ = ("index", "is_host", "kind")
    kind: str  # such as "cpu" or "cuda"
    index: int | None  # from 0 to 255; always 0 on the host
    is_host: bool  # whether it is `cpu`, `pinned`, `shared` or `disk`

    def __new__(cls, kind: str, index: int | None = None) -> Place:
        if type(kind) is str and type(index) is int and (kind, index) in _interned:
            return _interned[kind, index]
        if not isinstance(kind, str):
            raise InvalidTypeError(f"kind must be a string, got {kind!r}")
        if index is not None:
            if isinstance(index, bool) or not hasattr(index, "__index__"):
                raise InvalidTypeError(f"index must be an integer or None, got {index!r}")
            index = operator.index(index)
        kind = kinds.canonical(kind)
        is_host = kind in kinds.HOST
        most = 1 if is_host else _MOST_DEVICES
        if index is not None and not 0 <= index < most:
            raise PlaceError(f"the index of {kind} must be from 0 to {most - 1}, got {index}")
        key = (kind, 0 if is_host else index)
        if key not in _interned:
            place = super().__new__(cls)
            for name, value in (("kind", kind), ("index", key[1]), ("is_host", is_host)):
                object.__setattr__(place, name, value)
            _interned.setdefault(key, place)
        return _interned[key]

    @staticmethod
    def of(value: PlaceLike) -> Place:
        """The Place for a Place, a string such as "cuda:0", or a `torch.device`."""
        if type(value) is Place:
            return value
        if isinstance(value, str):
            return _parse(value)
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.device):
            return _parse(str(value))
        raise InvalidTypeError(f"a place is a Place, a string or a torch.device, got {value!r}")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a Place cannot be changed, so {name} cannot be set")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a Place cannot be changed, so {name} cannot be deleted")

    def __reduce__(self) -> tuple[Any, ...]:
        return Place, (self.kind, self.index)

    def __str__(self) -> str:
        return self.kind if self.is_host or self.index is None else f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"Place.of({str(self)!r})"


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Place:
    match = _TEXT.fullmatch(text.strip())
    if match is None:
        raise PlaceError(f"{text!r} is not a place; write a kind and an index, as in 'cuda:0'")
    try:
        return Place(match[1], None if match[2] is None else int(match[2]))
    except PlaceError as error:
        raise PlaceError(f"{text!r} is not a place: {error}") from None


if TYPE_CHECKING:
    import torch

    PlaceLike: TypeAlias = Place | str | torch.device
    """To annotate an argument that takes any place."""
else:  # a real union, which annotations can use at run time, without loading torch
    PlaceLike = Union[Place, str, ForwardRef("device", module="torch")]  # noqa: UP007

CPU = Place("cpu")
PINNED = Place("pinned")
SHARED = Place("shared")
DISK = Place("disk")
