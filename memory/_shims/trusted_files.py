"""Code is loaded only from files that no other user could have written, root aside."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path


def folders_to_search(cache: Path) -> list[Path]:
    return [cache, _subfolder(cache, os.geteuid()), _subfolder(cache, 0)]


def folder_to_write(cache: Path) -> Path:
    """The cache itself, or where others can write there too, a subfolder of this user's."""
    cache.mkdir(0o755, parents=True, exist_ok=True)
    if _is_trusted(cache.stat()):
        return cache
    own = _subfolder(cache, os.geteuid())
    own.mkdir(0o755, exist_ok=True)
    _check(own.lstat(), own)
    return own


@contextlib.contextmanager
def checked(path: Path) -> Iterator[Path]:
    """A path to the same file, whatever becomes of the folders above its own. Raises OSError."""
    descriptor = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        _check(os.fstat(descriptor), path.parent)
        _check(os.lstat(path.name, dir_fd=descriptor), path)
        folder = Path(f"/proc/self/fd/{descriptor}")
        yield folder / path.name if folder.exists() else path
    finally:
        os.close(descriptor)


def _subfolder(cache: Path, user: int) -> Path:
    return cache / f"user-{user}"


def _is_trusted(status: os.stat_result) -> bool:
    """A symbolic link has every permission, and so is not."""
    writable = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), 0) and not writable


def _check(status: os.stat_result, path: Path) -> None:
    if not _is_trusted(status):
        raise PermissionError(errno.EPERM, "another user owns it, or can write to it", str(path))
