"""Recording a whole job to one file, as it runs. docs/formats.md describes the journal."""

from __future__ import annotations

import errno
import os
import tempfile
from pathlib import Path

from memory._native import record as native
from memory._native.signals import Ignoring
from memory.allocators.facade import standard_facade
from memory.interface.place import CPU
from memory.job import inheritance
from memory.recording import labelling, outputs, trace_file, traces
from memory.shared.open_files import OpenFile

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MOST_BLOCKS = 50_000  # in the last snapshot, whose dicts must not be what kills the job


def _begin(descriptor: int, name: str) -> None:
    traces.warn_if_stacks_are_empty()
    native.open_journal(descriptor, name)
    if facade := standard_facade():
        labelling.start(_begin, facade.arenas.get(CPU).ledger)


def join(name: str) -> None:
    """In a descendant: add this process's events to the job's journal, if it has one."""
    with (
        Ignoring(OSError, KeyError, TypeError),  # the recording is over
        OpenFile(*inheritance.inherited()["journal"]).reached() as path,
    ):
        _begin(os.open(f"/proc/self/fd/{path}", os.O_RDWR), name)


class JobRecording:
    """The journal lies at `path` until `finish`, unless that is a pipe or cannot be mapped."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        outputs.refuse_other_kind(path, "--record", trace_file.is_trace)
        if not self._begin_in_place(name):
            with tempfile.TemporaryFile() as file:
                _begin(os.dup(file.fileno()), name)
        inheritance.hand_down(journal=OpenFile.of(native.journal_descriptor()))

    def _begin_in_place(self, name: str) -> bool:
        if outputs.is_stream(self.path):
            return False
        with outputs.replacing(self.path):
            pass  # a new file, since another run may still have the old one mapped
        descriptor = os.open(self.path, os.O_RDWR)
        try:
            _begin(descriptor, name)
        except OSError as error:
            if error.errno in NO_ROOM:
                raise
            return False
        return True

    def finish(self, most_events: int) -> int:
        """Gives the number of events that torch's viewer will not see. On failure the journal
        stays, and reads as a complete run."""
        from memory.recording import viewer_file

        try:
            labelling.refresh()
            facade = standard_facade()  # the program may have shut the library down
            snapshot = traces.snapshot(facade.arenas.opened() if facade else [], _MOST_BLOCKS)
            journal = os.dup(native.journal_descriptor())
        finally:
            native.end_journal()
            labelling.stop(_begin)
        try:
            with outputs.replacing(self.path) as file:
                return viewer_file.write(file, journal, snapshot, most_events)
        finally:
            os.close(journal)
