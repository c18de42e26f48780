"""Output files. Each appears whole or not at all, and replaces only a file of its own kind."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from memory._errors import InvalidValueError
from memory._native.signals import Ignoring

_DESCRIPTORS = re.compile(r"/proc/(\d+)(/task/\d+)?/fd|/dev/fd")
_MOST_LINKS = 40


def refuse_other_kind(
    path: Path, flag: str, is_ours: Callable[[Path], bool], kind: str = "trace"
) -> None:
    """Raises if `path` is a regular file with something in it that `is_ours` does not know."""
    if descriptor_of(path) is None and path.is_file() and path.stat().st_size and not is_ours(path):
        raise InvalidValueError(f"{flag} would overwrite {path}, which is no {kind}")


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor, which cannot be replaced."""
    try:
        return descriptor_of(path) is not None or not stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, or of what it links to, once it is complete.

    A stream is written to as it is.
    """
    try:
        if (descriptor := descriptor_of(path)) is not None:
            with open(descriptor, "wb", closefd=False) as file:  # which keeps the shell's offset
                yield file
        elif is_stream(path):
            with path.open("wb") as file:
                yield file
        else:
            with _replacing_file(Path(os.path.realpath(path)), sync) as whole:
                yield whole
    except OSError as error:
        if error.errno is None:
            raise
        raise type(error)(error.errno, error.strerror, str(path)) from None


def descriptor_of(path: Path) -> int | None:
    """The descriptor of this process that a path such as /dev/stdout stands for."""
    for _ in range(_MOST_LINKS):
        found = _DESCRIPTORS.fullmatch(os.path.realpath(path.parent))
        if found and path.name.isdecimal() and found[1] in (None, str(os.getpid())):
            return int(path.name) if os.path.lexists(path) else None
        if not path.is_symlink():
            break
        path = path.parent / os.readlink(path)
    return None


@contextlib.contextmanager
def _replacing_file(path: Path, sync: bool) -> Iterator[BinaryIO]:
    part = path.parent / f".{path.name[:50]}.{os.urandom(6).hex()}.part"
    nameless = _open_nameless(path.parent)
    try:
        with open(part if nameless is None else nameless, "w+b") as file:
            with Ignoring(FileNotFoundError, PermissionError):
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
            if nameless is not None:
                # A link cannot replace a file. With a folder's descriptor, Python calls linkat,
                # which follows the source; the descriptor is ignored for an absolute path.
                os.link(f"/proc/self/fd/{nameless}", part, src_dir_fd=nameless)
        part.replace(path)
    finally:
        with Ignoring(OSError):
            part.unlink()


def _open_nameless(folder: Path) -> int | None:
    """A file that vanishes if the process is killed, where the file system has such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with Ignoring(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None
