"""`measure`: a scope with a peak of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, Self

from memory._errors import StateError
from memory._native.signals import Undo
from memory.interface.protocols import Counter
from memory.interface.signals import LiveObjects, Scope
from memory.interface.sizes import format_size
from memory.interface.threads import ProcessLock


class PeakScope(Protocol):
    @property
    def peak(self) -> int: ...

    @property
    def delta(self) -> int: ...

    def stop(self) -> None: ...


class Measurable(Counter, Protocol):
    def open_scope(self) -> PeakScope: ...


class Measurement(Scope["Measurement"]):
    def __init__(self, counter: Measurable) -> None:
        self._counter = counter
        self._scope: PeakScope | None = None

    def _open(self, undo: Undo) -> Self:
        if self._scope is not None:
            raise StateError("a measurement serves once; call memory.measure() again")
        scope = self._counter.open_scope()  # which also stops when it is dropped
        undo.add(scope.stop)
        self._scope = scope
        return self

    def _started(self) -> PeakScope:
        if self._scope is None:
            raise StateError("a measurement starts with its `with` block")
        return self._scope

    @property
    def peak(self) -> int:
        return self._started().peak

    @property
    def delta(self) -> int:
        return self._started().delta

    def as_dict(self) -> dict[str, int]:
        return {"peak": self.peak, "delta": self.delta}

    def __repr__(self) -> str:
        if self._scope is None:
            return "<Measurement, not started>"
        return f"<Measurement: peak {format_size(self.peak)}, delta {format_size(self.delta)}>"


_scopes_lock = ProcessLock()
_open_scopes: LiveObjects[SharedPeakScope] = LiveObjects()


class SharedPeakScope:
    """For a counter with one peak. Before a scope resets that, the open ones take note of it."""

    def __init__(self, counter: Counter, reset_peak: Callable[[], object]) -> None:
        self._counter = counter
        self._end: int | None = None
        with _scopes_lock():
            _ = counter.peak  # raises where none is kept
            for other in _open_scopes:
                other._note_peak()
            reset_peak()
            self._start = self._high = counter.current
            _open_scopes.add(self)

    def _note_peak(self) -> None:
        if self._end is None:
            self._high = max(self._high, self._counter.peak)

    def stop(self) -> None:
        with _scopes_lock():
            self._note_peak()
            self._end = self._counter.current
            _open_scopes.discard(self)

    @property
    def peak(self) -> int:
        self._note_peak()
        return self._high - self._start

    @property
    def delta(self) -> int:
        return (self._counter.current if self._end is None else self._end) - self._start
