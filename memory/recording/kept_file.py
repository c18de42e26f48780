"""An output that `run` keeps current while the program, which may do anything to it, is running."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from memory._errors import InvalidValueError
from memory._native.signals import Ignoring
from memory.recording import outputs


class _Taken(Exception):
    """The path has become another's."""


class KeptFile:
    """It holds a lock on its file, and never replaces one that somebody else has written."""

    def __init__(
        self,
        path: Path,
        flag: str,
        is_ours: Callable[[Path], bool],
        kind: str,
        say: Callable[[str], None],
    ) -> None:
        self.path, self.is_stream, self._say = path, outputs.is_stream(path), say
        self.descriptor = -1
        if self.is_stream:
            if path.is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
            return
        outputs.refuse_other_kind(path, flag, is_ours, kind)
        is_new = not path.exists()
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._is_placeholder = is_new
        self._size = os.fstat(self.descriptor).st_size
        # The other run may have put a new file there, and let go of this one, just now.
        if not _lock(self.descriptor) or not self._is_at_its_path():
            raise InvalidValueError(f"another run is writing {path}; give {flag} another name")

    def note_size(self, size: int) -> None:
        """After a write in place."""
        self._size = size

    def has_been_changed(self) -> bool:
        """By its size, since its time would also change at a `touch`."""
        return os.fstat(self.descriptor).st_size != self._size

    def _is_at_its_path(self) -> bool:
        return os.path.samestat(os.stat(self.path), os.fstat(self.descriptor))

    def is_missing(self) -> bool:
        return not os.path.exists(self.path)

    def replace(self, write: Callable[[BinaryIO], object], sync: bool = False) -> None:
        """With a whole new file. If the path is another's by now, it goes beside that."""
        while True:
            try:
                return self._replace(write, sync)
            except _Taken:
                beside = self.path.with_stem(f"{self.path.stem[:200]}.{os.urandom(3).hex()}")
                self._say(f"{self.path} has been written by another, so ours is now {beside}")
                self.path = beside

    def _replace(self, write: Callable[[BinaryIO], object], sync: bool) -> None:
        kept = -1
        try:
            with outputs.replacing(self.path, sync=False) as file:
                _lock(kept := os.dup(file.fileno()))
                write(file)
                file.flush()
                if sync:
                    os.fsync(kept)
                size = os.fstat(kept).st_size
                self._check_not_taken()
            kept, self.descriptor, self._size = self.descriptor, kept, size
            self._is_placeholder = False
        finally:
            if kept >= 0:
                os.close(kept)

    def _check_not_taken(self) -> None:
        with Ignoring(FileNotFoundError):
            if not self._is_at_its_path() or self.has_been_changed():
                raise _Taken

    def replace_for_good(self, write: Callable[[BinaryIO], object]) -> None:
        """The last time, which is the only time for a stream."""
        if not self.is_stream:
            Path(os.path.realpath(self.path)).parent.mkdir(parents=True, exist_ok=True)
            return self.replace(write, sync=True)
        with contextlib.ExitStack() as held:
            if self.path.is_fifo():
                try:  # it stays open, or a reader would see an end
                    held.callback(os.close, os.open(self.path, os.O_WRONLY | os.O_NONBLOCK))
                except OSError:
                    if outputs.descriptor_of(self.path) is None:
                        self._say(f"waiting for a reader of {self.path}")
            write(held.enter_context(outputs.replacing(self.path)))

    def discard_if_unused(self) -> None:
        """For a run that has not started after all."""
        if not self.is_stream and self._is_placeholder:
            with Ignoring(OSError):
                os.unlink(os.path.realpath(self.path))


def _lock(descriptor: int) -> bool:
    """False if another has it. A file system without locks grants them all."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
