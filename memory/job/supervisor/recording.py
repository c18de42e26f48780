"""`run --record`: a thread that drains the members' channels into the journal."""

from __future__ import annotations

import errno
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from memory._native.watch import Drain, Watch
from memory.job.supervisor.summary import is_complete
from memory.recording import trace_file
from memory.recording.journal_file import EVENTS, NOTES, SAMPLES, SITES
from memory.recording.journal_writer import JournalWriter
from memory.recording.kept_file import KeptFile

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Seconds between two drains, which is about what a kill of all processes loses. Each one holds up a
# program that uses all cores, so only a young run gets the shorter.
_FIRST_PAUSE, _PAUSE = 0.03, 0.06
_MOST_SITES = 20_000
_Part = tuple[int, int, bytes, int]


class Recording:
    def __init__(self, path: Path, most_events: int, say: Callable[[str], None]) -> None:
        self.file = KeptFile(path, "--record", trace_file.is_trace, "trace", say)
        self._most_events, self._say = most_events, say
        self._journal: JournalWriter | None = None
        # What the journal says of each live process.
        self._noted: dict[int, tuple[object, ...]] = {}
        self._sites: dict[bytes, int] = {}  # their ids
        self._ended: set[int] = set()
        self._version, self._sampled_at, self._began = -1, 0.0, time.monotonic()
        self._peak: dict[str, Any] = {}
        self._has_ended, self._error = False, 0

    def prepare(self, watch: Watch) -> None:
        self._watch, self._drain = watch, Drain(watch)
        try:
            self._journal = JournalWriter(self.file, watch.start_ns)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            self._drain.close()
            self._say(f"warning: nothing is recorded, and the program goes on: {error.strerror}")

    def start(self) -> None:
        if self._journal is not None:
            self._thread = threading.Thread(target=self._keep_draining, daemon=True)
            self._thread.start()

    def _keep_draining(self) -> None:
        while not self._has_ended and not self._error:
            pause = min(_FIRST_PAUSE + (time.monotonic() - self._began) / 100, _PAUSE)
            self._append([*self._take(pause), *self._sample_if_due()])

    def _append(self, parts: list[_Part]) -> None:
        if self._journal is None or self._error:
            return
        try:
            self._journal.append(parts, self._ended)
        except (OSError, MemoryError, RuntimeError) as error:  # the last is a thread refused
            self._error = getattr(error, "errno", None) or errno.ENOMEM
            self._drain.close()
            cause = getattr(error, "strerror", None) or repr(error)
            self._say(f"warning: the recording has stopped, and the program goes on: {cause}")

    def _take(self, pause: float) -> Iterator[_Part]:
        for process, pid, name, notes, events, count, lost, is_last in self._drain.take(pause):
            now = pid, name, lost
            if (count or process in self._noted) and self._noted.get(process) != now:
                self._noted[process] = now
                notes = _line("process", pid=pid, name=name, lost=lost) + notes
            if notes:
                yield NOTES, process, notes, len(notes)
            if count:
                yield EVENTS, process, events, count
            if is_last and process in self._noted:
                del self._noted[process]
                self._ended.add(process)

    def _sample_if_due(self) -> Iterator[_Part]:
        """A short run needs samples close together to show a trend, and a long one does not."""
        now = time.monotonic()
        routine = min(0.05 + (now - self._began) / 60, 2)
        if now - self._sampled_at > (0.04 if self._version != self._watch.version else routine):
            self._version, self._sampled_at = self._watch.version, now
            yield from self._sample(json.loads(self._watch.history()))

    def _sample(self, history: dict[str, Any], more: bytes = b"") -> Iterator[_Part]:
        last = _without_files(history["last"])
        rows = {row["pid"]: row for row in last["processes"]}
        for pid, row in rows.items():
            row |= history["details"].get(str(pid), {})
        for pid, site, nbytes in self._drain.heaps():
            if site not in self._sites and len(self._sites) < _MOST_SITES:
                self._sites[site] = len(self._sites) + 1
                text = b'{"note": "site", "id": %d, %s\n' % (len(self._sites), site[1:])
                yield SITES, 0, text, len(text)
            if pid in rows and site in self._sites:
                rows[pid].setdefault("sites", {})[self._sites[site]] = nbytes
        text = _line("job", **last)
        if (peak := _without_files(history["peak"])) != self._peak:
            text, self._peak = text + _line("peak", **peak), peak
        yield SAMPLES, 0, text + more, len(text + more)

    def end(self, history: dict[str, Any], status: int, ending: list[str]) -> None:
        """From here on the file reads as the whole run."""
        if self._journal is None:
            return
        self._has_ended = True
        self._drain.wake()
        self._thread.join()
        if not self._error:
            kills = [{"pid": each["pid"], "time": each["time"]} for each in history["kills"] or ()]
            code = os.waitstatus_to_exitcode(status)
            note = _line("ending", lines=ending, status=code, oom_kills=kills)
            self._append([*self._take(0), *self._sample(history, note)])
        self._drain.close()
        try:
            self._journal.end(is_complete(status), self._error)
        except OSError as error:
            self._say(f"{self.file.path} was not finished: {error}")

    def finish_for_viewer(self) -> None:
        if self._journal is None or self._error == errno.ESTALE:
            return
        try:
            from memory.recording import viewer_file

            left_out = viewer_file.finish(self.file, self._journal, self._most_events)
        except (OSError, MemoryError, ImportError) as error:
            is_there = not self.file.is_stream and not self.file.is_missing()
            what = "was not finished for torch's viewer" if is_there else "was not saved"
            return self._say(f"{self.file.path} {what}: {str(error) or 'out of memory'}")
        note = f"; torch's viewer will not show its oldest {left_out:,} events" if left_out else ""
        self._say(f"trace saved to {self.file.path}{note}")


def _line(kind: str, **fields: Any) -> bytes:
    return json.dumps({"note": kind, **fields}).encode() + b"\n"


def _without_files(job: dict[str, Any]) -> dict[str, Any]:
    rows = [
        {key: value for key, value in each.items() if not isinstance(value, dict)}
        for each in job["processes"]
    ]
    return job | {"processes": rows}
