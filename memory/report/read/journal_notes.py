"""The notes of a journal: what the ids in its events stand for, and samples of the whole job."""

from __future__ import annotations

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import attrs

from memory.recording.origins import (
    Origin,
    OriginTable,
    Stack,
    is_our_frame,
    module_of,
    role_of,
    tags_of,
)
from memory.recording.owners import as_text
from memory.report.read.history import PARTS, Death, Detail, JobSample, Site

_ID = re.compile(rb'"id": ?(\d{1,10})(?=[,}])')


@attrs.define
class Notes:
    """Those of one process."""

    pid: int | None = None
    name: str | None = None
    places: dict[int, str] = attrs.Factory(dict)
    tags: dict[int, tuple[str, ...]] = attrs.Factory(dict)
    stacks: dict[int, Origin] = attrs.Factory(dict)  # without tags
    lost: int = 0
    folded: Counter[int] = attrs.Factory(Counter)  # events, by the id of their place

    def folded_on(self, place: str) -> int:
        return max(sum(n for key, n in self.folded.items() if self.places.get(key) == place), 0)

    def origin(self, stack: int, tags: int) -> Origin:
        found = self.stacks.get(stack) or Origin()
        return Origin(found.stack, self.tags.get(tags, ()), found.module, found.role)


class NoteReader:
    def __init__(self, table: OriginTable) -> None:
        self._table = table
        # Workers repeat each other's stacks under other ids, so the key is the line without its id.
        self._stacks: dict[bytes, Origin] = {}
        self.job: list[JobSample] = []
        self.peak: JobSample | None = None
        self.ending: list[str] = []
        self.status: int | None = None
        self.deaths: dict[int, Death] = {}  # by pid
        self._sites: dict[str, Site] = {}
        self.damaged = self.left_out = 0

    def read(self, lines: Iterable[bytes]) -> Notes:
        notes = Notes()
        for line in lines:
            found = _ID.search(line)
            key = line[: found.start()] + line[found.end() :] if found else line
            if found and key in self._stacks:
                notes.stacks[int(found[1])] = self._stacks[key]
                continue
            try:
                self._add(json.loads(line.decode(errors="replace")), key, notes)
            except (ValueError, TypeError, KeyError, RecursionError):
                self.damaged += 1
        return notes

    def _add(self, note: Any, key: bytes, notes: Notes) -> None:
        match note["note"]:
            case "process":
                notes.pid, notes.name = _number(note["pid"]), _text(note["name"])
                notes.lost = _number(note.get("lost", 0))
            case "folded":
                for place, count in note["events"]:
                    notes.folded[_number(place)] += _number(count)
            case "left_out":
                self.left_out += _number(note["processes"])
            case "ending":
                self.ending = [_text(line) for line in note["lines"]]
                self.status = _number(note["status"]) if "status" in note else None
                self.deaths |= {each.pid: each for each in oom_kills(note)}
            case "death":
                death = Death(_number(note["time"]), _number(note["pid"]), _number(note["signal"]))
                self.deaths.setdefault(death.pid, death)
            case "site":
                origin = Origin(self._stack(note["frames"]))
                kind = _text(note["kind"])
                site = Site("python", origin, True) if kind == "storage" else Site(kind, origin)
                self._sites[str(_number(note["id"]))] = site
            case "peak":
                self.peak = job_sample(note)
            case "place":
                notes.places[_number(note["id"])] = _text(note["name"])
            case "tags":
                notes.tags[_number(note["id"])] = tags_of(note["names"])
            case "stack":
                stack = self._stack(note["frames"])
                origin = Origin(stack, (), module_of(note.get("module")), role_of(note.get("role")))
                notes.stacks[_number(note["id"])] = self._stacks[key] = origin
            case "job":
                rows = [each for each in note["processes"] if "busy" in each]
                details = {_number(each["pid"]): self._detail(each) for each in rows}
                self.job.append(job_sample(note)._replace(details=details))

    def _stack(self, frames: Any) -> Stack:
        return self._table.stack(
            (file, line, function)
            for file, line, function in frames
            if isinstance(file, str) and not is_our_frame(file)
        )

    def _detail(self, row: dict[str, Any]) -> Detail:
        sites: dict[Site, int] = {}
        for key, nbytes in dict(row.get("sites", ())).items():
            if site := self._sites.get(key):
                sites[site] = sites.get(site, 0) + _number(nbytes)
        heap, own, inherited, busy, copied = (_number(row[key]) for key in Detail._fields[:-1])
        return Detail(heap, own, inherited, busy, copied, sites)


def oom_kills(note: dict[str, Any]) -> list[Death]:
    kills = note.get("oom_kills") or ()
    return [Death(_number(each["time"]), _number(each["pid"]), 9, True) for each in kills]


def job_sample(note: dict[str, Any]) -> JobSample:
    processes = [
        {"pid": _number(each["pid"]), "name": _text(each["name"])}
        | {part: _number(each.get(part) or 0) for part in PARTS}
        for each in note["processes"]
    ]
    limit = _number(note.get("limit") or 0) or None
    given = dict(note.get("container") or {})
    container = {_text(name): _number(nbytes) for name, nbytes in given.items()}
    used = _number(note.get("used") or 0)
    spill = _spill(note["spill"]) if note.get("spill") else None
    return JobSample(_number(note["time"]), used, limit, processes, container, spill)


def _spill(given: dict[str, Any]) -> dict[str, Any]:
    sizes = {key: _number(given[key]) for key in ("current", "peak", "total", "read", "written")}
    lines = {_text(line): _number(nbytes) for line, nbytes in dict(given["lines"]).items()}
    return {"folder": _text(given["folder"]), **sizes, "lines": lines}


def _number(value: Any) -> int:
    if type(value) is not int or abs(value) >= 1 << 63:
        raise TypeError(f"it has {reprlib.repr(value)} in place of a whole number")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"it has {reprlib.repr(value)} in place of a string")
    return as_text(value)
