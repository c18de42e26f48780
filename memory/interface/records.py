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

    free: int
    total: int

    def as_dict(self) -> dict[str, Any]:
        return self._asdict()

    def __repr__(self) -> str:
        return as_text(self, self._asdict())

    def _repr_html_(self) -> str:
        return as_html(self, self._asdict())


@attrs.frozen(kw_only=True, repr=False)
class DeviceInfo(Record):
    """What never changes about a device. None means that the device does not say."""

    place: Place
    vendor: str
    name: str
    architecture: str
    capability: tuple[int, int] | None = None
    compute_units: int | None = None
    warp_size: int | None = None
    total_memory: int | None = None
    integrated: bool | None = None
    supports_bf16: bool | None = None
    toolkit: str | None = None
    page_locked: bool = False


@attrs.frozen(kw_only=True, repr=False)
class Stats(Record):
    """All figures of one place. Ours are read at one instant."""

    place: Place
    allocated: int
    allocated_peak: int
    reserved: int
    reserved_peak: int
    cached: int
    limit: int | None
    allocations: int
    frees: int
    failures: int
    segments: int
    rss: int | None = None
    torch_allocated: int | None = None
    torch_reserved: int | None = None


class TagStats(NamedTuple):
    """The bytes under one tag on one place."""

    current: int
    peak: int
    limit: int | None

    def as_dict(self) -> dict[str, Any]:
        return self._asdict()

    def __repr__(self) -> str:
        return as_text(self, self._asdict())

    def _repr_html_(self) -> str:
        return as_html(self, self._asdict())


@attrs.frozen(kw_only=True, repr=False)
class Refusal(Record):
    """A request that was refused.

    `limit` is the one that refused it, be it a tag's or the job's, and otherwise the place's. `tag`
    is the one whose budget refused it, and otherwise the innermost that was open.
    """

    place: Place
    requested: int
    allocated: int
    limit: int | None
    cause: Cause
    tag: str | None


@attrs.frozen(kw_only=True, repr=False)
class ProcessStats(Record):
    """One process of a job. `allocated` is exact, and covers the host places.

    `resident` is its PSS, and the sum of `pool`, `shared`, `mapped_files` and `other`. `arrow` is
    the part of `other` that Arrow's pool has handed out, or None where Arrow is not loaded.
    """

    pid: int
    name: str
    allocated: int
    resident: int
    pool: int
    shared: int
    mapped_files: int
    other: int
    arrow: int | None = None
    largest_files: dict[str, int] = attrs.field(factory=dict, hash=False)  # bytes, by path


@attrs.frozen(kw_only=True, repr=False)
class JobStats(Record):
    """A process and its Python descendants.

    `resident` is their summed PSS. `used` is what the kernel cannot reclaim of it, plus the pages
    of our blocks that are not yet written. `peak` is the most that `used` has been.
    """

    processes: tuple[ProcessStats, ...]
    resident: int
    used: int
    peak: int
    limit: int | None
