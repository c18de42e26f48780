"""DispatchStub: one function for each kind, vendor or architecture of device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import memory
from device_contexts._calls import Dispatcher

F = TypeVar("F", bound=Callable[..., Any])
_MOST_SPELLINGS = 256


class _Target(NamedTuple):
    """The devices that a function serves. An empty field matches any."""

    kind: str
    vendor: str = ""
    architecture: str = ""

    def __str__(self) -> str:
        details = " ".join(filter(None, self[1:]))
        return f"{self.kind} ({details})" if details else self.kind


class DispatchStub(Dispatcher):
    """Calls the function for the device of its first argument: a place, a tensor or a handle.

        scale = DispatchStub("scale")

        @scale.register("cpu", "cuda")
        def generic(x, factor): ...

        @scale.register("cuda", architecture="gfx942")
        def tuned(x, factor): ...

        scale(tensor, 2.0)

    All arguments are passed on. `pinned`, `shared` and `disk` count as `cpu`.
    """

    name: str  # for error messages

    def __init__(self, name: str) -> None:
        self.name = name
        self._functions: dict[_Target, Callable[..., Any]] = {}
        self._detailed: set[str] = set()  # the kinds for which the device itself matters

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds that have a function."""
        return tuple(sorted({target.kind for target in self._functions}))

    def register(
        self, *kinds: str, vendor: str | None = None, architecture: str | None = None
    ) -> Callable[[F], F]:
        """A decorator that makes a function serve these kinds, or those of their devices whose
        `DeviceInfo` has this vendor and architecture.

        The most specific match wins: an architecture over a vendor, and that over a kind alone.
        """
        details = _name("vendor", vendor), _name("architecture", architecture)
        targets = [_Target(_kind_of(memory.Place(kind)), *details) for kind in kinds]
        if not targets:
            raise memory.InvalidTypeError("register() needs a kind of device, such as 'cpu'")

        def add(function: F) -> F:
            if not callable(function):
                raise memory.InvalidTypeError(f"expected a function, got {function!r}")
            for each in targets:
                if self._functions.get(each, function) is not function:
                    raise memory.InvalidValueError(f"{self.name} already has a function for {each}")
            self._functions.update(dict.fromkeys(targets, function))
            if any(details):
                if not self._detailed:
                    memory.MemoryUtils.instance().watch(self._forget_devices, "device_info")
                self._detailed.update(target.kind for target in targets)
            self._forget()
            return function

        return add

    def _forget_devices(self) -> None:
        self._forget()

    def _choose(self, *args: Any) -> Callable[..., Any]:
        if not args:
            raise memory.InvalidTypeError(f"{self.name} needs a place or a tensor, by position")
        kind, key = _kind_and_key(args[0])
        if key is not args[0]:
            self._memory_types.add(type(args[0]))
        matches, lasting = [_Target(kind)], True
        if kind in self._detailed:
            place = memory.Place.of("cpu" if kind == "cpu" else key)
            device, lasting = memory.device_info(place), place.index is not None
            vendors, architectures = (device.vendor.lower(), ""), (device.architecture.lower(), "")
            matches = [_Target(kind, v, a) for a in architectures for v in vendors]
        function = next(
            (self._functions[each] for each in matches if each in self._functions), None
        )
        if function is None:
            raise memory.UnsupportedError(
                f"{self.name} does not support {matches[0]}; it supports {self._served()}"
            )
        if lasting and len(self._known) < _MOST_SPELLINGS:
            self._known[key] = function
        return function

    def _served(self) -> str:
        return ", ".join(map(str, sorted(self._functions))) or "none"

    def __repr__(self) -> str:
        return f"<DispatchStub {self.name}: {self._served()}>"


def _name(what: str, value: str | None) -> str:
    if value is not None and not isinstance(value, str):
        raise memory.InvalidTypeError(f"{what} must be a string, got {value!r}")
    if value is not None and not value.strip():
        raise memory.InvalidValueError(f"{what} must be a name or None, got {value!r}")
    return (value or "").strip().lower()


def _kind_of(place: memory.Place) -> str:
    return "cpu" if place.is_host else place.kind


def _kind_and_key(first: Any) -> tuple[str, Any]:
    """Its kind of device, and what the native call path will look it up by."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(first, torch.device):
        return first.type, first
    if isinstance(first, memory.Allocation | memory.View) or (
        torch and isinstance(first, torch.Tensor)
    ):
        try:
            place = memory.device_of(first)
        except memory.PlaceError:  # a kind of torch's alone, such as meta
            return str(first.device.type), first.device  # type: ignore[union-attr]
        return place.kind, place
    return _kind_of(memory.Place.of(first)), first
