"""Recordings and snapshots, in the format of torch's memory viewer."""

from __future__ import annotations

import functools
import os
import platform
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from memory._errors import InvalidValueError, StateError
from memory._native.checks import check_size
from memory._native.pool import KNOWS_THIS_PYTHON
from memory._native.record import Action, Capture, Ring
from memory._native.signals import Undo
from memory.allocators.arena import Arena
from memory.allocators.arenas import Arenas
from memory.interface.place import CPU
from memory.interface.signals import Scope
from memory.interface.threads import ProcessLock
from memory.recording import cells, labelling, trace_file
from memory.recording.viewer_segments import owner_of, segments_of

_MOST_EVENTS = 1 << 28
_Reporter = Callable[[dict[str, Any], str | None, int | None, int], str]
_WORDS: dict[int, list[str]] = {action: [word] for action, word in trace_file.WORDS.items()}
_WORDS[Action.FREE] = _WORDS[Action.FREE_REQUESTED] + _WORDS[Action.FREE_COMPLETED]


class _Moment:
    """The state of all places, copied as of one instant and put into words later."""

    def __init__(self, arenas: list[Arena], ring: Ring | None = None, stop: bool = False) -> None:
        opened = sorted(arenas, key=lambda arena: (arena.place.kind, arena.index))
        self.places = [str(arena.place) for arena in opened]
        self.capture = Capture([arena.ledger for arena in opened], ring, stop)

    def snapshot(self) -> dict[str, Any]:
        owners, findings = functools.cache(self._owner), _Findings()
        traces = _events(self.capture, owners, len(self.places), findings)
        ours = {
            "version": trace_file.VERSION,
            "places": self.places,
            "dropped": self.capture.dropped,
        }
        more = {"steps": findings.steps, "mapped": list(findings.mapped.values())}
        return {
            "segments": segments_of(self.capture.blocks(), owners, findings.labels),
            "device_traces": traces,
            trace_file.KEY: ours | {key: value for key, value in more.items() if value},
        }

    def _owner(self, key: tuple[int, int]) -> dict[str, Any]:
        return owner_of(*self.capture.owner(*key))


class _Findings:
    """What the census has said. A label holds for all the life of the block at its address."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.mapped: dict[int, dict[str, Any]] = {}
        self.labels: dict[int, dict[str, Any]] = {}
        self._allocations: dict[int, dict[str, Any]] = {}

    def add(
        self, number: int, address: int, size: int, time_us: int, owner: dict[str, Any]
    ) -> None:
        label: dict[str, Any] = {name: owner[name] for name in ("module", "role") if name in owner}
        if number == Action.LABEL:
            self.labels[address] = label
            self._allocations.get(address, {}).update(label)
        elif number == Action.MAPPED:
            self.mapped[address] = {"size": size, "module": label.get("module", "")}
        elif number == Action.UNMAPPED:
            self.mapped.pop(address, None)
        else:
            self.steps.append(time_us)

    def follow(self, event: dict[str, Any]) -> None:
        if event["action"] == "alloc":
            self._allocations[event["addr"]] = event
            self.labels.pop(event["addr"], None)
        elif event["action"] == "free_completed":
            self._allocations.pop(event["addr"], None)
            event.update(self.labels.pop(event["addr"], ()))


def _events(
    capture: Capture, owners: Any, devices: int, findings: _Findings
) -> list[list[dict[str, Any]]]:
    traces: list[list[dict[str, Any]]] = [[] for _ in range(devices)]
    for device, number, address, size, stream, time_us, key in capture.events():
        if number not in _WORDS:
            findings.add(number, address, size, time_us, owners(key))
            continue
        for action in _WORDS[number]:
            traces[device].append(
                {
                    "action": action,
                    "device_free" if action == "oom" else "addr": address,
                    "size": size,
                    "stream": stream,
                    "time_us": time_us,
                    **owners(key),
                }
            )
            findings.follow(traces[device][-1])
    return traces


def snapshot(arenas: list[Arena]) -> dict[str, Any]:
    return _Moment(arenas).snapshot()


def warn_if_stacks_are_empty() -> None:
    if not KNOWS_THIS_PYTHON:
        warnings.warn(
            f"stacks are empty on Python {platform.python_version()}, which is newer than any that "
            "this release of device-memory was tested on",
            RuntimeWarning,
            stacklevel=5,
        )


class Recording(Scope["Recording"]):
    def __init__(
        self,
        arenas: Arenas,
        reporter: _Reporter,
        *,
        stacks: bool = False,
        max_events: int = 1_000_000,
    ) -> None:
        if not 1 <= check_size(max_events, "max_events") <= _MOST_EVENTS:
            raise InvalidValueError(f"max_events must be 1 to {_MOST_EVENTS}, got {max_events}")
        if stacks:
            warn_if_stacks_are_empty()
        self._arenas, self._stacks, self._capacity = arenas, bool(stacks), max_events
        self._reporter = reporter
        self._lock = ProcessLock()  # guards the two fields below
        self._ring: Ring | None = None
        self._last: _Moment | None = None

    def _open(self, undo: Undo) -> Self:
        with self._lock():
            if self._ring is not None or self._last is not None:
                raise StateError("a recording serves once; call memory.record() again")
            undo.add(labelling.stop, self)
            undo.add(setattr, self, "_ring", None)
            ring = Ring(self._capacity, self._stacks)
            undo.add(ring.stop)
            undo.add(self._finish)
            self._ring = ring
            if self._stacks:
                cells.follow()
                labelling.start(self, self._arenas.get(CPU).ledger)
        return self

    def _finish(self) -> None:
        with self._lock():
            if self._ring is not None and self._last is None:
                self._last = self._moment(stop=True)

    def _moment(self, stop: bool = False) -> _Moment:
        ring = self._running()
        if self._stacks:
            labelling.refresh()
        return _Moment(self._arenas.opened(), ring, stop)

    def _running(self) -> Ring:
        if self._ring is None:
            raise StateError("a recording starts with its `with` block")
        return self._ring

    @property
    def dropped(self) -> int:
        with self._lock():
            return self._last.capture.dropped if self._last else self._running().dropped

    def snapshot(self) -> dict[str, Any]:
        with self._lock():
            moment = self._last or self._moment()
        return moment.snapshot()

    def __repr__(self) -> str:
        state = "finished" if self._last else "running" if self._ring else "not started"
        return f"<Trace of up to {self._capacity:,} events, {state}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        trace_file.write(self.snapshot(), Path(path))

    def report(self, *, by: str | None = None, depth: int | None = None, top: int = 10) -> str:
        return self._reporter(self.snapshot(), by, depth, top)
