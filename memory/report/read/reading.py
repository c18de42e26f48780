"""Opens any input, within limits on its size and on memory: a journal, a snapshot, gzip, a pipe."""

from __future__ import annotations

import contextlib
import gzip
import os
import re
import resource
import stat
import tempfile
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO

from memory._errors import FormatError
from memory.interface.sizes import format_size
from memory.recording import journal_file, trace_file
from memory.report.read import journal, plain_pickle, snapshot, summary_file
from memory.report.read.history import Trace
from memory.report.read.snapshot_events import EventReader

_BLOCK = 1 << 20
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*[{\[\]"\d])')
_PROFILER_KEYS = (b'"traceEvents"', b'"schemaVersion"', b'"deviceProperties"', b'"ph"')


def read(path: Path, most_bytes: int = trace_file.MOST_BYTES) -> Trace:
    """The FormatError leaves naming the file to the caller."""
    with _opened(path, most_bytes) as file, trace_file.without_collection():
        size, head = os.fstat(file.fileno()).st_size, os.pread(file.fileno(), 4096, 0)
        if not size:
            raise FormatError("it is empty")
        if span := trace_file.find_journal(file.fileno()):
            with _naming_the_limit(None):
                return journal.read(file.fileno(), *span, most_bytes)
        if summary_file.may_be_one(head) and size <= summary_file.MOST_BYTES:
            return summary_file.read(os.pread(file.fileno(), size, 0))
        if _JSON.match(head):
            what = "a profiler's JSON" if any(key in head for key in _PROFILER_KEYS) else "JSON"
            raise FormatError(
                f"it is {what}, which is another format; give a trace from `run --record`, or a "
                "snapshot from torch.cuda.memory._dump_snapshot"
            )
        if _contains(file, size, journal_file.MAGIC):
            raise FormatError("its end is cut off, which has the journal of the whole job")
        may_be_ours = _contains(file, size, trace_file.KEY.encode())
        return _read_pickle(file, size, EventReader(compacts=True, may_be_ours=may_be_ours))


def _contains(file: BinaryIO, size: int, word: bytes) -> bool:
    starts = reversed(range(0, size, _BLOCK))
    return any(word in os.pread(file.fileno(), _BLOCK + len(word), at) for at in starts)


def _read_pickle(file: BinaryIO, size: int, events: EventReader) -> Trace:
    with _memory_bound((256 << 20) + 64 * size) as bound, _naming_the_limit(bound):
        loaded = plain_pickle.load(file, events.compact)
    with _naming_the_limit(None):
        try:
            return snapshot.read(loaded, events)
        except FormatError:
            if not events.has_compacted:
                raise
    del loaded  # it may only seem damaged
    return _read_pickle(file, size, EventReader())


@contextlib.contextmanager
def _opened(path: Path, most_bytes: int) -> Iterator[BinaryIO]:
    """As a regular file. What comes from a pipe or from gzip goes to a temporary one."""
    with contextlib.ExitStack() as files:
        file: BinaryIO = files.enter_context(path.open("rb"))
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            file = files.enter_context(_spooled(file, most_bytes, "it is"))
        elif status.st_size > most_bytes:
            raise _too_large("it is", most_bytes)
        if os.pread(file.fileno(), 2, 0) == trace_file.GZIP_MAGIC:
            try:
                unpacked = gzip.GzipFile(fileobj=file, mode="rb")
                file = files.enter_context(_spooled(unpacked, most_bytes, "unpacked, it is"))
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise FormatError(f"its gzip data is damaged: {error}") from None
        yield file


@contextlib.contextmanager
def _spooled(source: BinaryIO | BufferedIOBase, most_bytes: int, it: str) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as file:
        while block := source.read(_BLOCK):
            if file.tell() + len(block) > most_bytes:
                raise _too_large(it, most_bytes)
            file.write(block)
        file.flush()
        file.seek(0)
        yield file


def _too_large(it: str, most_bytes: int) -> FormatError:
    return FormatError(f"{it} over the limit of {format_size(most_bytes)}; raise --max-size")


@contextlib.contextmanager
def _memory_bound(nbytes: int) -> Iterator[int | None]:
    """One damaged byte can make the unpickler fill a table of 64 GiB.

    Gives `nbytes`, or None if the process has a lower limit already.
    """
    import psutil

    before = resource.getrlimit(resource.RLIMIT_AS)
    bound = psutil.Process().memory_info().vms + nbytes
    lower = before[0] == resource.RLIM_INFINITY or bound < before[0]
    with contextlib.suppress(ValueError, OSError):
        if lower:
            resource.setrlimit(resource.RLIMIT_AS, (bound, before[1]))
    try:
        yield nbytes if lower else None
    finally:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_AS, before)


@contextlib.contextmanager
def _naming_the_limit(bound: int | None) -> Iterator[None]:
    # Worded beforehand, while there is memory for it.
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if bound is not None:
        what = f"the limit of {format_size(bound)} for a pickle of its size"
    elif limit != resource.RLIM_INFINITY:
        what = f"this process's limit of {format_size(limit)} (ulimit -v)"
    else:
        what = "the system gives this process"
    error = FormatError(f"reading it needs more memory than {what}")
    try:
        yield
    except MemoryError:
        raise error from None
