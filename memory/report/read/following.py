"""Follows the job's samples in a journal or a summary that is still being written.

It reads no events, and keeps a few hundred samples, so its cost does not grow with the run.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeVar

from memory._errors import FormatError
from memory.recording import journal_file, trace_file
from memory.recording.journal_file import JournalFile
from memory.recording.origins import OriginTable
from memory.report.read import summary_file
from memory.report.read.history import JobSample
from memory.report.read.journal_notes import NoteReader

_MOST_SAMPLES = 400
T = TypeVar("T")


class Follower:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._notes = NoteReader(OriginTable())
        self._file: tuple[int, int] | None = None  # a journal is replaced when it is folded
        self._offset = 0
        self.samples: list[JobSample] = []
        self.has_ended = False
        self.ending: list[str] = []
        self.written_at = 0.0  # seconds since 1970

    def read(self) -> None:
        descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            self.written_at = status.st_mtime
            if span := trace_file.find_journal(descriptor):
                self._read_journal(JournalFile(descriptor, *span), (status.st_ino, span[0]))
            elif summary_file.may_be_one(os.pread(descriptor, 4096, 0)):
                trace = summary_file.read(os.pread(descriptor, summary_file.MOST_BYTES, 0))
                self.has_ended = trace.status is not None or not trace.cut_short
                self.ending = trace.ending
                self._add(trace.job[-1:])
            else:
                raise FormatError("it is not from `run --record` or `run --summary`")
        finally:
            os.close(descriptor)

    def _read_journal(self, journal: JournalFile, identity: tuple[int, int]) -> None:
        if journal.version != journal_file.VERSION:
            raise FormatError(f"it is a journal of version {journal.version}; use `report` for it")
        if identity != self._file or self._offset > identity[1] + journal.size:
            self._file, self._offset = identity, 0
        chunks = list(journal.chunks_from(self._offset) if self._offset else journal.chunks())
        if chunks:
            self._offset = chunks[-1].offset + chunks[-1].size
        most = _MOST_SAMPLES if not self.samples else 2
        sites, samples = (
            [each for each in chunks if each.kind == kind]
            for kind in (journal_file.SITES, journal_file.SAMPLES)
        )
        lines = list(journal.lines(_spread(samples, _MOST_SAMPLES)))
        jobs = _spread([line for line in lines if line.startswith(b'{"note": "job"')], most)
        endings = [line for line in lines if line.startswith(b'{"note": "ending"')]
        self._notes.read([*journal.lines(sites), *jobs, *endings])
        self._add(sorted(self._notes.job, key=lambda sample: sample.time))
        self._notes.job.clear()
        self.has_ended, self.ending = (
            journal.ended or bool(endings) or bool(journal.error),
            self._notes.ending,
        )

    def _add(self, new: list[JobSample]) -> None:
        newest = self.samples[-1].time if self.samples else -1
        self.samples += [sample for sample in new if sample.time > newest]
        if len(self.samples) > 2 * _MOST_SAMPLES:
            self.samples = _spread(self.samples, _MOST_SAMPLES)


def _spread(items: list[T], most: int) -> list[T]:
    """The last is among them."""
    return items[::-1][:: len(items) // most + 1][::-1]
