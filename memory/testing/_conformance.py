"""Runs the checks on a back end, so that a broken one can neither hang nor crash the caller."""

from __future__ import annotations

import contextvars
import gc
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Mapping

import memory
from memory import Place, PlaceLike
from memory.testing import _driver_checks, _library_checks

Check = Callable[[PlaceLike], None]
_MOST_SECONDS = 60.0  # for one check
_trusted: weakref.WeakValueDictionary[tuple[int, Place], memory.Backend] = (
    weakref.WeakValueDictionary()
)


def check_backend(place: PlaceLike) -> None:
    """Run all CHECKS on a place that nothing else is using: `check_backend("cuda:0")`.

    Raises an AssertionError that lists each failure. It needs about 64 MiB.
    """
    place = memory.current_place(place)
    _run_all(_driver_checks.CHECKS, place, ", so the others were not run")
    _run_all(_library_checks.CHECKS, place)


def _run_all(checks: Mapping[str, Callable[[Place], None]], place: Place, note: str = "") -> None:
    failures = {name: error for name, check in checks.items() if (error := _failure(check, place))}
    if failures:
        lines = "".join(f"\n  {name}: {error!r}" for name, error in failures.items())
        first = next(iter(failures.values()))
        raise AssertionError(f"{place} fails {len(failures)} check(s){note}:{lines}") from first


def _failure(check: Callable[[Place], None], place: Place) -> BaseException | None:
    """It runs on a thread, which is left behind if it hangs."""
    errors: list[BaseException] = []

    def run() -> None:
        try:
            check(place)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or its blocks would count in the next
            errors.append(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
    thread.start()
    thread.join(_MOST_SECONDS)
    if thread.is_alive():
        return TimeoutError(f"it did not end within {_MOST_SECONDS:g} s")
    if errors:
        gc.collect()
    return errors[0] if errors else None


def _alone(check: Callable[[Place], None], needs_a_sound_driver: bool) -> Check:
    def run(place: PlaceLike) -> None:
        place = memory.current_place(place)
        backend = memory.get_backend(place)
        if needs_a_sound_driver and (id(backend), place) not in _trusted:
            _run_all(_driver_checks.CHECKS, place, ", so this one was not run")
            _trusted[id(backend), place] = backend
        if error := _failure(check, place):
            raise error

    return run


CHECKS: Mapping[str, Check] = types.MappingProxyType(
    {name: _alone(check, False) for name, check in _driver_checks.CHECKS.items()}
    | {name: _alone(check, True) for name, check in _library_checks.CHECKS.items()}
)
"""Each check's function, by its name, to parametrize a test with. It takes a place."""
