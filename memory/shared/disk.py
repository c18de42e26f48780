"""The place `disk`: the shared place's mechanism, on a file that the kernel may page out."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import attrs

from memory._errors import BackendError
from memory._native.handles import Allocation
from memory._native.shared import SharedPages, disk_room
from memory.interface.records import DeviceInfo, Usage
from memory.interface.streams import Stream
from memory.shared.folders import default_folder
from memory.shared.place import SharedBackend
from memory.shared.shared_strategy import SharedStrategy

_TABLE_BYTES = 4 << 20  # what a new file takes for its table of holders


class DiskStrategy(SharedStrategy):
    backend: DiskBackend

    def allocate(self, nbytes: int, stream: Stream | None) -> Allocation | None:
        self.backend.folder()  # a process that only receives blocks needs none
        return super().allocate(nbytes, stream)

    def _needs(self) -> str:
        return f"a folder that it can write, which was {self.backend.folder()!r}"


class DiskBackend(SharedBackend):
    kind = "disk"
    options = ("idle_seconds", "disk_dir")
    own_strategy = DiskStrategy
    is_on_disk = True

    def __init__(self, given_folder: Callable[[], str | None] = lambda: None) -> None:
        self._given_folder = given_folder

    @functools.cached_property
    def _default_folder(self) -> str:
        return default_folder()

    def folder(self) -> str:
        return self._given_folder() or self._default_folder

    def info(self, index: int) -> DeviceInfo:
        return attrs.evolve(super().info(index), name=f"Host memory on files in {self.folder()}")

    def usage(self, index: int) -> Usage:
        try:
            disk = os.statvfs(self.folder())
        except OSError as error:
            raise BackendError(f"the folder of the place disk cannot be read: {error}") from None
        free = max(disk_room(os.fsencode(self.folder())) - _TABLE_BYTES, 0)
        return Usage(free, disk.f_blocks * disk.f_frsize)

    def explain_shortage(self) -> str:
        return f" Its files are in {self.folder()!r}, where some room is always left to others."

    def _page_source(self, cached: bool) -> SharedPages:
        try:
            return SharedPages(os.fsencode(self.folder()))
        except BackendError:  # which an allocation raises
            return SharedPages(os.fsencode(os.devnull))
