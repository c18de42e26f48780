"""The method table, and the singleton that holds it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, final

import attrs

from memory._errors import InvalidTypeError, NotInitializedError, UnsupportedError
from memory.interface.signals import scope
from memory.interface.threads import ProcessLock

# A slot's signature stands once, on the plain function of its name in functions.py.
Slot: TypeAlias = Callable[..., Any] | None


def require_interpreter_lock() -> None:
    """A free-threaded Python turns it on as it loads the native modules, unless told not to."""
    if sys.version_info >= (3, 13) and not sys._is_gil_enabled():
        raise UnsupportedError(
            "device-memory needs the global interpreter lock, which PYTHON_GIL=0 or -X gil=0 has "
            "turned off. Start Python without that setting."
        )


@attrs.frozen(kw_only=True)
class MemoryMethods:
    """The table. A slot takes the arguments of the plain function of its name.

    Example: `MemoryUtils.instance().init(MemoryMethods(alloc=my_alloc))`.
    """

    allocator_facade: Slot = None
    alloc: Slot = None
    add_reclaimer: Slot = None
    release: Slot = None
    set_limit: Slot = None
    get_limit: Slot = None

    copy: Slot = None
    record_stream: Slot = None
    in_same_stream: Slot = None

    stat_current: Slot = None
    stat_peak: Slot = None
    reset_peak: Slot = None
    counter: Slot = None
    stats: Slot = None
    measure: Slot = None
    usage: Slot = None

    tag: Slot = None
    tag_stats: Slot = None
    record: Slot = None
    snapshot: Slot = None
    check: Slot = None

    install: Slot = None
    uninstall: Slot = None

    init_devices: Slot = None
    device_info: Slot = None
    get_backend: Slot = None
    emplace_device_contexts: Slot = None
    # device_contexts publishes the plain functions of these four.
    places: Slot = None
    current_place: Slot = None
    set_current: Slot = None
    use: Slot = None

    # Called by a repeated memory.init(**options), and by memory.shutdown().
    configure: Slot = None
    close: Slot = None

    # Called by Buffer. Without the first it grows through `alloc` and `copy` alone, and without the
    # second it has no `max_nbytes`.
    grow_buffer: Slot = None
    reserve_buffer: Slot = None

    headroom: Slot = None
    last_oom: Slot = None
    job_stats: Slot = None
    prometheus_collector: Slot = None

    def __attrs_post_init__(self) -> None:
        for name in _SLOTS:
            slot = getattr(self, name)
            if slot is not None and not callable(slot):
                raise InvalidTypeError(f"the slot {name!r} must be callable or None, got {slot!r}")


_SLOTS = tuple(attrs.fields_dict(MemoryMethods))
table_lock = ProcessLock()
_caches: list[tuple[str, dict[Any, Any]]] = []


def clear_with(cache: dict[Any, Any], *slots: str) -> dict[Any, Any]:
    """Have a cache emptied when one of the slots changes; for `device_info`, the devices too."""
    _caches.extend((slot, cache) for slot in slots)
    return cache


def forget_cached() -> None:
    """For when devices come or go."""
    for slot, cache in _caches:
        if slot == "device_info":
            cache.clear()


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

    __slots__ = ("_methods", *_SLOTS)
    _methods: MemoryMethods | None

    if TYPE_CHECKING:

        def __getattr__(self, slot: str) -> Callable[..., Any]: ...

    def __new__(cls) -> MemoryUtils:
        return utils

    @staticmethod
    def instance() -> MemoryUtils:
        return utils

    @property
    def initialized(self) -> bool:
        return self._methods is not None

    @property
    def methods(self) -> MemoryMethods:
        if self._methods is None:
            raise NotInitializedError("the method table was read before memory.init()")
        return self._methods

    def init(self, methods: MemoryMethods) -> None:
        """Use this table from now on. Blocks from the last one stay valid."""
        if not isinstance(methods, MemoryMethods):
            raise InvalidTypeError(f"expected MemoryMethods, got {methods!r}")
        require_interpreter_lock()
        self._fill(methods)

    @scope
    def override(self, **slots: Slot) -> Iterator[MemoryMethods]:
        """Replace slots for all threads inside a `with` block, which gets the table from before.

        Example: `with utils.override(usage=lambda place: Usage(0, 100)): ...`.
        """
        for name in slots.keys() - _SLOTS:
            raise InvalidTypeError(f"unknown slot {name!r}; the slots are {', '.join(_SLOTS)}")
        with table_lock():
            before = self.methods
            self._fill(attrs.evolve(before, **slots))
        try:
            yield before
        finally:
            with table_lock():
                # A shutdown or a new table inside the block is not undone.
                if (now := self._methods) is not None:
                    ours = [name for name in slots if getattr(now, name) is slots[name]]
                    self._fill(attrs.evolve(now, **{name: getattr(before, name) for name in ours}))

    def __repr__(self) -> str:
        return f"<MemoryUtils, {'' if self.initialized else 'not '}initialized>"

    def _fill(self, methods: MemoryMethods | None) -> None:
        with table_lock():
            before = getattr(self, "_methods", None)
            for name in _SLOTS:
                slot = getattr(methods, name, None)
                setattr(self, name, _refusal(name, methods is not None) if slot is None else slot)
            self._methods = methods
            for name, cache in _caches:
                if getattr(methods, name, None) is not getattr(before, name, None):
                    cache.clear()


utils: MemoryUtils = object.__new__(MemoryUtils)
utils._fill(None)
