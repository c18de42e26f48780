"""Those who cache what a slot gave, and must hear when it changes."""

import inspect
import weakref
from collections.abc import Callable, Collection

from memory._native.signals import Ignoring

_watchers: list[tuple[Callable[[], Callable[[], object] | None], tuple[str, ...]]] = []


def add_watcher(callback: Callable[[], object], slots: tuple[str, ...]) -> None:
    is_method = inspect.ismethod(callback)
    _watchers.append((weakref.WeakMethod(callback) if is_method else lambda: callback, slots))


def tell_watchers(changed: Collection[str]) -> None:
    for watcher in _watchers.copy():
        if (callback := watcher[0]()) is None:
            with Ignoring(ValueError):  # another thread was first
                _watchers.remove(watcher)
        elif any(name in changed for name in watcher[1]):
            callback()


def forget_cached() -> None:
    """For when devices come or go."""
    tell_watchers(["device_info"])
