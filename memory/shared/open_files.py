"""Reaching a file that another process has open. Only a process of the same user can."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import NamedTuple


class OpenFile(NamedTuple):
    pid: str  # as /proc knows it
    descriptor: int
    device: int
    inode: int

    @classmethod
    def of(cls, descriptor: int) -> OpenFile:
        status = os.fstat(descriptor)
        return cls(os.readlink("/proc/self"), descriptor, status.st_dev, status.st_ino)

    @contextlib.contextmanager
    def reached(self, copy: int | None = None) -> Iterator[int]:
        """A descriptor of it: `copy`, which is taken over, or else one that is only a path, since
        the numbers may be a stranger's pipe or terminal by now."""
        path = f"/proc/{self.pid}/fd/{self.descriptor}"
        descriptor = os.open(path, os.O_PATH) if copy is None else copy
        try:
            status = os.fstat(descriptor)
            if (status.st_dev, status.st_ino) != (self.device, self.inode):
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            yield descriptor
        finally:
            os.close(descriptor)
