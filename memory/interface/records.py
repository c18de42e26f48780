"""Frozen records that the library hands out."""

from typing import Any, NamedTuple, cast

import attrs

from memory._errors import Cause
from memory.interface.display import as_html, as_text
from memory.interface.place import Place


class Record:
    """The base of frozen attrs classes that print with units, and as a table in a notebook."""

    __slots__ = ()

    def as_dict(self) -> dict[str, Any]:
        """Plain data, ready for JSON or a logger. A place becomes its name."""
        return {name: _plain(value) for name, value in self._fields().items()}

    def _fields(self) -> dict[str, Any]:
        return attrs.asdict(cast(attrs.AttrsInstance, self), recurse=False)

    def __repr__(self) -> str:
        return as_text(self, self._fields())

    def _repr_html_(self) -> str:
        return as_html(self, self._fields())


def _plain(value: object) -> object:
    if isinstance(value, Record):
        return value.as_dict()
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return str(value) if isinstance(value, Place) else value


class Usage(NamedTuple):
    """Bytes on a device, over all processes."""

    free: int  # what can still be had, within any container's limit
    total: int  # the device's size, or the container's if that is less

    def as_dict(self) -> dict[str, Any]:
        """Plain data, ready for JSON or a logger."""
        return self._asdict()

    def __repr__(self) -> str:
        return as_text(self, self._asdict())

    def _repr_html_(self) -> str:
        return as_html(self, self._asdict())


@attrs.frozen(kw_only=True, repr=False)
class DeviceInfo(Record):
    """What never changes about a device. None means that the device does not say."""

    place: Place  # the device
    vendor: str  # such as "nvidia" or "amd"
    name: str  # an empty or generic one is replaced by one that has the architecture
    architecture: str  # such as "sm_90" or "gfx942"
    capability: tuple[int, int] | None = None  # the compute capability, on NVIDIA alone
    compute_units: int | None = None  # multiprocessors, or cores
    warp_size: int | None = None  # the threads that run in step
    total_memory: int | None = None  # in bytes
    integrated: bool | None = None  # whether it shares the host's memory
    supports_bf16: bool | None = None  # whether it computes in bfloat16
    toolkit: str | None = None  # the version of the vendor's toolkit
    page_locked: bool = False  # for `pinned`: whether a driver really pins it


@attrs.frozen(kw_only=True, repr=False)
class Stats(Record):
    """All figures of one place. Ours are read at one instant."""

    place: Place  # whose figures these are
    allocated: int  # bytes asked of this library and still held
    allocated_peak: int  # the most that `allocated` has been
    reserved: int  # bytes held from the system, the cache included
    reserved_peak: int  # the most that `reserved` has been
    cached: int  # the part of `reserved` that is free for reuse
    limit: int | None  # the cap on `allocated`
    allocations: int  # how many requests have been served
    frees: int  # how many blocks have gone back
    failures: int  # how many requests have been refused
    segments: int  # how many ranges are held from the system
    rss: int | None = None  # on `cpu`, the process's resident bytes
    torch_allocated: int | None = None  # torch's own figure for an accelerator
    torch_reserved: int | None = None  # torch's own figure for an accelerator, with its cache


class TagStats(NamedTuple):
    """The bytes under one tag on one place."""

    current: int  # the bytes now
    peak: int  # the most that `current` has been
    limit: int | None  # the tag's budget

    def as_dict(self) -> dict[str, Any]:
        """Plain data, ready for JSON or a logger."""
        return self._asdict()

    def __repr__(self) -> str:
        return as_text(self, self._asdict())

    def _repr_html_(self) -> str:
        return as_html(self, self._asdict())


@attrs.frozen(kw_only=True, repr=False)
class Refusal(Record):
    """A request that was refused."""

    place: Place  # where it was made
    requested: int  # the bytes asked for
    allocated: int  # the bytes that were live there
    limit: int | None  # the tag's or the job's, if that refused it, and otherwise the place's
    cause: Cause  # "limit", "fragmentation" or "device"
    tag: str | None  # the one whose budget refused it, and otherwise the innermost that was open


@attrs.frozen(kw_only=True, repr=False)
class ProcessStats(Record):
    """One process of a job. The figures are bytes."""

    pid: int
    """Its process id."""
    name: str
    """The script's, `multiprocessing`'s, or `loader worker`."""
    allocated: int
    """Its own counters for `cpu`, `pinned` and `shared`, and so exact. It includes inherited and
    received blocks, so do not add these up.
    """
    resident: int
    """Its PSS, which is the sum of `pool`, `shared`, `mapped_files` and `other`."""
    pool: int
    """Our private memory, cache included."""
    shared: int
    """Shared memory: ours, torch's, and mapped files on a tmpfs."""
    mapped_files: int
    """Mapped weights, data sets and libraries. A weight that training has overwritten stays here,
    and counts in the job's `used` too.
    """
    other: int
    """Python objects, and what libraries take from `malloc`."""
    arrow: int | None = None
    """The part of `other` that Arrow's pool has handed out, or None where pyarrow is not loaded."""
    largest_files: dict[str, int] = attrs.field(factory=dict, hash=False)
    """The five largest of `mapped_files`: their bytes, by path."""
    overwritten_files: dict[str, int] = attrs.field(factory=dict, hash=False)
    """The bytes of privately mapped files that it has written to, and so copied, by path."""
    copied: int = 0
    """In a fork: the part of `other` that it shared with its parent, until one of them wrote to
    it. Reading a Python object is a write. It is 0 for a process that has not joined.
    """
    joined: bool = True
    """Whether it has the library. Any other process is counted, and cannot be refused."""


@attrs.frozen(kw_only=True, repr=False)
class SpillStats(Record):
    """What a job has put on files, since it did not fit. The figures are bytes."""

    folder: str
    """Where the files are."""
    current: int
    """What is on files now."""
    peak: int
    """The most that `current` has been."""
    total: int
    """All that has ever been put on files."""
    read: int
    """What the job has read from disks since it first spilled. The kernel does not count by file,
    so this includes the job's other files.
    """
    written: int
    """Likewise what it has written, or is due to write."""
    lines: dict[str, int] = attrs.field(factory=dict, hash=False)
    """`total` by source line, for the ten largest."""


@attrs.frozen(kw_only=True, repr=False)
class JobStats(Record):
    """A process and all its descendants. The figures are bytes."""

    processes: tuple[ProcessStats, ...]
    """Each live process."""
    resident: int
    """Their summed PSS, in which inherited and shared pages count once."""
    used: int
    """The part that the kernel cannot reclaim, so without the clean pages of mapped files. Our
    blocks count in full from their allocation, written or not. It includes `container`.
    """
    peak: int
    """The most that `used` has been."""
    limit: int | None
    """The cap on `used`, or None."""
    soft_limit: int | None = None
    """The level of `used` for `past_soft_limit`, or None."""
    container: dict[str, int] = attrs.field(factory=dict, hash=False)
    """What else counts against the container: `other_processes`, `tmpfs`, `locked_files`, `kernel`
    and `supervisor`. It is empty outside a container, and where the job has only a share of one.
    """
    spill: SpillStats | None = None
    """What is on files, or None for a job that may not spill."""
