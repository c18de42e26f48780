"""Where a block came from: its stack, tags, module and role."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from memory.recording.owners import NO_MODULE, NO_TAG, Frame, as_text, owner_lines

ROLES = ("parameters", "gradients", "optimizer", "activations", "temporaries", "batches", "other")

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("memory", "device_contexts", "_device_memory")
_OUR_CODE = tuple(f"{_ROOT / package}{os.sep}" for package in _PACKAGES)
_LAUNCHERS = ("<frozen runpy>", "/runpy.py", "/bin/device-memory")
_LONGEST_NAME, _MOST_TAGS = 1000, 300
_OPTIONAL_KEYS = ("tags", "user_metadata", "module", "role")
_MOST_CACHED = 50_000


class Stack:
    """Frames, innermost first. A table has one object for each, so they compare by identity."""

    def __init__(self, frames: tuple[Frame, ...] = ()) -> None:
        self.frames = frames

    @functools.cached_property
    def lines(self) -> tuple[str, str]:
        return owner_lines(self.frames)


class Origin(NamedTuple):
    """The fields are as the file has them. The properties that give names give printable text."""

    stack: Stack = Stack()
    tags: tuple[str, ...] = ()  # outermost first
    module: str = ""
    role: str = ""  # one of ROLES for every block of a History

    @property
    def frames(self) -> tuple[Frame, ...]:
        return self.stack.frames

    @property
    def tag(self) -> str:
        return as_text("/".join(self.tags)) or NO_TAG

    @property
    def line(self) -> str:
        """The user's own line."""
        return self.stack.lines[0]

    @property
    def library(self) -> str:
        """The line inside a library that the user's line led to, or ""."""
        return self.stack.lines[1]

    def name(self, grouping: str) -> str:
        if grouping == "module":
            return as_text(self.module) or NO_MODULE
        return self.line if grouping == "line" else self.tag if grouping == "tag" else self.role

    def labelled(self, label: Origin) -> Origin:
        return Origin(self.stack, self.tags, label.module or self.module, label.role)


def is_our_frame(file: str) -> bool:
    """Whether the file is of this library, or one through which `run` starts a program."""
    return file.startswith(_OUR_CODE) or file.endswith(_LAUNCHERS)


def tags_of(names: Any) -> tuple[str, ...]:
    names = names[:_MOST_TAGS] if isinstance(names, list) else [names]
    return tuple(name[:_LONGEST_NAME] for name in names if isinstance(name, str))


def module_of(value: Any) -> str:
    return value[:_LONGEST_NAME] if isinstance(value, str) else ""


def role_of(value: Any) -> str:
    return "" if not isinstance(value, str) or not value else value if value in ROLES else "other"


def column(records: Iterable[dict[str, Any]], key: str) -> Iterator[Any]:
    return map(dict.get, records, itertools.repeat(key))


class OriginTable:
    """Numbers the distinct origins of a file. Number 0 is the unknown one."""

    def __init__(self) -> None:
        self.origins = [Origin()]
        self._numbers = {Origin(): 0}
        self._frames: dict[Frame, Frame] = {}
        self._stacks: dict[tuple[Frame, ...], Stack] = {(): Origin().stack}
        # By the ids of a snapshot's objects, which it shares between its records.
        self._records: dict[tuple[Stack, int, int, int], int] = {}
        self._lists: dict[int | tuple[int, ...], Stack] = {}
        self._cached: list[object] = []  # kept alive, so that no other object gets their ids

    def number(self, origin: Origin) -> int:
        number = self._numbers.setdefault(origin, len(self.origins))
        if number == len(self.origins):
            self.origins.append(origin)
        return number

    def stack(self, triples: Iterable[tuple[Any, Any, Any]]) -> Stack:
        """From a file, line and function for each frame. Malformed frames are left out."""
        found = []
        for file, line, function in triples:
            if type(file) is type(function) is str and type(line) is int and abs(line) < 1 << 32:
                frame = Frame(file[-_LONGEST_NAME:], line, function[:_LONGEST_NAME])
                found.append(self._frames.setdefault(frame, frame))
        frames = tuple(found)
        return self._stacks.setdefault(frames, Stack(frames))

    def of_record(self, record: dict[str, Any]) -> int:
        """For a snapshot's block or event."""
        get = record.get
        frames, tags = get("frames"), get("tags") or get("user_metadata") or None
        module, role = get("module"), get("role")
        stack = self._lists.get(id(frames)) or self._stack_of(frames)
        key = stack, id(tags), id(module), id(role)
        if (number := self._records.get(key)) is None:
            self._keep((tags, module, role))
            origin = Origin(stack, tags_of(tags), module_of(module), role_of(role))
            number = self._records[key] = self.number(origin)
        return number

    def of_records(self, records: list[dict[str, Any]]) -> list[int]:
        """Like `of_record`, and quicker where many share their values."""
        present = [key for key in _OPTIONAL_KEYS if any(column(records, key))]
        columns = (map(id, column(records, key)) for key in ("frames", *present))
        keys = list(zip(*columns, strict=True))
        distinct = dict(zip(keys, records, strict=True))
        numbers = {key: self.of_record(record) for key, record in distinct.items()}
        return list(map(numbers.__getitem__, keys))

    def _stack_of(self, frames: Any) -> Stack:
        if not isinstance(frames, list) or not frames:
            return self.origins[0].stack
        self._keep(frames)
        members = tuple(map(id, frames))  # torch gives each event a list of its own
        if (stack := self._lists.get(members)) is None:
            stack = self._lists[members] = self.stack(
                (frame.get("filename"), frame.get("line"), frame.get("name"))
                for frame in frames
                if isinstance(frame, dict)
            )
        self._lists[id(frames)] = stack
        return stack

    def _keep(self, cached: object) -> None:
        if len(self._cached) > _MOST_CACHED:
            self._records.clear()
            self._lists.clear()
            self._cached.clear()
        self._cached.append(cached)
