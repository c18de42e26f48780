"""How a holder of a `shared_once` result shows it to other processes, with no thread.

It keeps a small anonymous file open, whose name has the key: the *manifest*. That has the result's
pickle, and names its blocks. A newcomer finds it in /proc, and takes the blocks from their tables.
So any holder will do, even one that is stopped.
"""

from __future__ import annotations

import errno
import os
import pickle
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from memory._native.handles import Allocation
from memory._native.signals import Ignoring
from memory.interface.place import Place
from memory.interface.signals import destructor
from memory.shared import sharing
from memory.shared.open_files import OpenFile

_FINISHED = 0o400  # the mode of a manifest that is all there
_OWN_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Manifest(NamedTuple):
    result: bytes  # a pickle that refers to the blocks by their positions
    blocks: Sequence[Allocation]


class _Shown:
    """An open manifest. A result is whole only with all its blocks, so the first free closes it."""

    def __init__(self, descriptor: int) -> None:
        self._file: OpenFile | None = OpenFile.of(descriptor)

    @destructor
    def close(self) -> None:
        if (file := self._file) is not None:
            self._file = None
            with Ignoring(OSError):  # the program may have closed it, and used the number again
                status = os.fstat(file.descriptor)
                if (status.st_dev, status.st_ino) == (file.device, file.inode):
                    os.close(file.descriptor)


def show(key: str, manifest: Manifest) -> None:
    """For as long as this process holds the blocks. Its forks show them too."""
    if not manifest.blocks:  # nothing would ever close it
        return
    named = []
    for block in manifest.blocks:
        ticket, descriptor = block._lease().owner.identify()
        if descriptor < 0:  # the program has closed it, so nobody could get the block from here
            return
        named.append((str(block.place), ticket, tuple(OpenFile.of(descriptor)[1:]), block.nbytes))
    with open(os.memfd_create(key), "wb") as file:
        os.fchmod(file.fileno(), 0o600)
        pickle.dump((manifest.result, named), file)
        file.flush()
        os.fchmod(file.fileno(), _FINISHED)
        shown = _Shown(os.dup(file.fileno()))
    for block in manifest.blocks:
        block.on_free(shown.close)


def find(key: str) -> Manifest | None:
    """This process then holds the blocks, and shows them."""
    own, target = os.readlink("/proc/self"), f"/memfd:{key} (deleted)"
    for pid in [own, *(name for name in os.listdir("/proc") if name.isdecimal() and name != own)]:
        for path in _open_files(pid, target):
            try:
                manifest = _take(pid, path, target)
            except OSError as error:  # its holder has ended, or let go
                if error.errno in _OWN_SHORTAGES:
                    raise
                continue
            if manifest is not None:
                if pid != own:
                    show(key, manifest)
                return manifest
    return None


def _open_files(pid: str, target: str) -> Iterator[str]:
    with Ignoring(FileNotFoundError, ProcessLookupError, PermissionError):
        if os.stat(f"/proc/{pid}").st_uid == os.geteuid():
            for name in os.listdir(f"/proc/{pid}/fd"):
                with Ignoring(FileNotFoundError):
                    if os.readlink(path := f"/proc/{pid}/fd/{name}") == target:
                        yield path


def _take(pid: str, path: str, target: str) -> Manifest | None:
    descriptor = os.open(path, os.O_PATH)  # the number may be any other file's by now
    try:
        own, status = f"/proc/self/fd/{descriptor}", os.fstat(descriptor)
        # Root can look into any process, and another user's file can be handed to one of ours.
        if status.st_uid != os.geteuid() or os.readlink(own) != target:
            return None
        data = Path(own).read_bytes() if stat.S_IMODE(status.st_mode) == _FINISHED else b""
    finally:
        os.close(descriptor)
    if not data:
        return None
    result, named = pickle.loads(data)
    blocks = []
    for place, ticket, file, nbytes in named:
        with OpenFile(pid, *file).reached() as descriptor:
            block = sharing.receiver(Place(place)).receive(ticket, True, descriptor)
        assert block is not None
        block._set_size(nbytes)
        blocks.append(block)
    return Manifest(result, blocks)
