"""The method table, and the singleton that holds it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, TypeVar, final

import attrs

from memory._errors import InvalidTypeError, NotInitializedError, UnsupportedError
from memory._forks import no_fork
from memory._native.signals import Undo
from memory.interface.fitting import Slot, fitted
from memory.interface.signals import Scope, restarted
from memory.interface.slots import SLOTS, MemoryMethods
from memory.interface.threads import ProcessLock
from memory.interface.watchers import add_watcher, tell_watchers

P = ParamSpec("P")
T = TypeVar("T")


def require_interpreter_lock() -> None:
    """A free-threaded Python turns it on as it loads the native modules, unless told not to."""
    if sys.version_info >= (3, 13) and not sys._is_gil_enabled():
        raise UnsupportedError(
            "device-memory needs the global interpreter lock, which PYTHON_GIL=0 or -X gil=0 has "
            "turned off. Start Python without that setting."
        )


table_lock = ProcessLock()


def _check_names(names: Iterable[str]) -> None:
    for name in set(names).difference(SLOTS):
        raise InvalidTypeError(f"unknown slot {name!r}; the slots are {', '.join(SLOTS)}")


def _with_defaults(methods: MemoryMethods | None) -> dict[str, Slot]:
    given = {name: slot for name in SLOTS if (slot := getattr(methods, name, None)) is not None}
    if methods is None or len(given) in (0, len(SLOTS)):
        return given
    with no_fork():
        from memory.services.defaults import derived_from

    return derived_from(methods) | given


def _takes_the_arguments_of(
    _: Callable[P, object],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    return lambda method: method


def _refusal(name: str, initialized: bool) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        if initialized:
            raise NotInitializedError(f"the method table's slot {name!r} is empty")
        raise NotInitializedError(f"{name}() was called before memory.init()")

    return refuse


@final
class MemoryUtils:
    """Holds the table, and has one method per slot. Callers use the plain functions.

    Each method is the slot's own callable, or one that raises, so a call checks nothing.
    """

    __slots__ = ("_methods", "_slots", *SLOTS)
    _methods: MemoryMethods | None
    _slots: dict[str, Slot]  # the table's and their defaults, before they were fitted

    if TYPE_CHECKING:

        def __getattr__(self, slot: str) -> Callable[..., Any]: ...

    def __new__(cls) -> MemoryUtils:
        return utils

    @staticmethod
    def instance() -> MemoryUtils:
        """The one object of this class."""
        return utils

    @property
    def initialized(self) -> bool:
        """Whether there is a table."""
        return self._methods is not None

    @property
    def methods(self) -> MemoryMethods:
        """The table, as it was given."""
        if self._methods is None:
            raise NotInitializedError("the method table was read before memory.init()")
        return self._methods

    def init(self, methods: MemoryMethods) -> None:
        """Use this table from now on. Blocks from the last one stay valid."""
        if not isinstance(methods, MemoryMethods):
            raise InvalidTypeError(f"expected MemoryMethods, got {methods!r}")
        require_interpreter_lock()
        self._fill(methods)

    @_takes_the_arguments_of(MemoryMethods)
    def override(self, **slots: Any) -> Scope[MemoryMethods]:
        """Replace slots for all threads inside a `with` block, which gets the table from before.

        Example: `with utils.override(usage=lambda place: Usage(0, 100)): ...`.
        """

        def restore(before: MemoryMethods) -> None:
            with table_lock():
                # A shutdown or a new table inside the block is not undone.
                if (now := self._methods) is not None:
                    ours = [name for name in slots if getattr(now, name) is slots[name]]
                    self._fill(attrs.evolve(now, **{name: getattr(before, name) for name in ours}))

        def replace(undo: Undo) -> MemoryMethods:
            _check_names(slots)
            with table_lock():
                before = self.methods
                undo.add(restore, before)
                self._fill(attrs.evolve(before, **slots))
            return before

        return Scope(replace)

    def watch(self, callback: Callable[[], object], *slots: str) -> None:
        """Call `callback()` once one of these slots changes: `utils.watch(cache.clear, "use")`.

        `device_info` also changes when devices come or go. A method's object is held weakly.
        """
        _check_names(slots)
        add_watcher(callback, slots)

    def __repr__(self) -> str:
        return f"<MemoryUtils, {'' if self.initialized else 'not '}initialized>"

    @restarted
    def _fill(self, methods: MemoryMethods | None) -> None:
        with table_lock():
            slots, before = _with_defaults(methods), self._slots
            changed = [name for name in SLOTS if slots.get(name) is not before.get(name)]
            for name in SLOTS:
                if name not in slots:
                    setattr(self, name, _refusal(name, methods is not None))
                elif name in changed:
                    setattr(self, name, fitted(name, slots[name]))
            self._methods = methods
            tell_watchers(changed)
            self._slots = slots


utils: MemoryUtils = object.__new__(MemoryUtils)
utils._slots = {}
utils._fill(None)
