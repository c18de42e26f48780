"""The file of `run --summary`. It is kept current, since a kill may take the supervisor too."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from memory._native.signals import Ignoring
from memory._native.watch import Watch
from memory.job.supervisor import words
from memory.recording.kept_file import KeptFile
from memory.recording.owners import signal_name

_PAUSE, _LONGEST_PAUSE = 0.03, 5.0  # seconds between two writes


class Summary:
    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self.file = KeptFile(path, "--summary", _is_summary, "summary", say)
        self._say, self._has_ended = say, threading.Event()
        self._thread: threading.Thread | None = None

    def prepare(self, watch: Watch) -> None:
        """A killed run must not leave an older summary."""
        if not self.file.is_stream:
            self._write(json.loads(watch.history()), None)

    def start(self, watch: Watch) -> None:
        if not self.file.is_stream:
            self._thread = threading.Thread(target=self._keep_current, args=[watch], daemon=True)
            self._thread.start()

    def _keep_current(self, watch: Watch) -> None:
        while not self._has_ended.is_set():
            version = watch.version
            with Ignoring(OSError):  # the last write says so, if it fails too
                self._write(json.loads(watch.history()), None)
            if not self._has_ended.wait(_PAUSE):
                watch.wait_for_change(version, _LONGEST_PAUSE)

    def stop(self) -> None:
        """Before the watch's own `stop`, which wakes the thread."""
        self._has_ended.set()

    def finish(self, history: dict[str, Any], status: int) -> None:
        if self._thread is not None:
            self._thread.join()
        try:
            self._write(history, status)
        except OSError as error:
            self._say(f"the summary was not saved: {error}")

    def _write(self, history: dict[str, Any], status: int | None) -> None:
        data = json.dumps(_summary(history, status), indent=None if status is None else 2)
        replace = self.file.replace if status is None else self.file.replace_for_good
        replace(lambda file: file.write(data.encode() + b"\n"))


def is_complete(status: int) -> bool:
    """Python, and many others, clean up after a Ctrl-C and then die of its signal."""
    return not os.WIFSIGNALED(status) or signal_name(os.WTERMSIG(status)) == "SIGINT"


def _summary(history: dict[str, Any], status: int | None) -> dict[str, Any]:
    killed = status is not None and os.WIFSIGNALED(status)
    return {
        **history["peak"],
        "spill": history["last"]["spill"],
        "unattributed": words.unattributed(history["peak"]),
        "complete": status is not None and is_complete(status),
        "status": None if status is None or killed else os.WEXITSTATUS(status),
        "signal": signal_name(os.WTERMSIG(status or 0)) if killed else None,
        "oom_kills": history["kills"],
        "past_soft_limit": history["past_soft_limit"],
        "unjoined": history["unjoined"],
        "last": history["last"],
    }


def _is_summary(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            data = json.loads(file.read(64 << 20))
        except (ValueError, RecursionError):
            return False
    return isinstance(data, dict) and {"processes", "resident", "unattributed"} <= data.keys()
