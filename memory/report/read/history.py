"""What was read from a trace or a journal: the life of each block, in NumPy arrays.

Times are nanoseconds since `Trace.start`, and share that clock over all processes and places.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from memory.recording.origins import Origin

Longs = NDArray[np.int64]
Indices = NDArray[np.int32]
Addresses = NDArray[np.uint64]
Mask = NDArray[np.bool_]

PARTS = ("allocated", "resident", "pool", "shared", "mapped_files", "other")
CAUSES = ("limit", "tag_limit", "job_limit", "fragmentation", "device")  # as a journal counts


def _no_longs() -> Longs:
    return np.zeros(0, np.int64)


class Failure(NamedTuple):
    """A request that was refused."""

    event: int
    size: int
    stream: int
    origin: Origin
    cause: str | None = None  # one of CAUSES
    limit: int | None = None


class Mapped(NamedTuple):
    """A parameter in host memory that is not ours. It is announced late, at `since`."""

    size: int
    module: str
    since: int
    until: int | None  # None if it stayed


@attrs.define(eq=False)
class History:
    """One place of one process. Its events are numbered from 0.

    A block is an index into the arrays from `addresses` to `origin_of`. It is live after event `e`
    if `born <= e < died`, so it counts until its free has completed. The blocks that were born in
    the recording are in the order of their births.
    """

    place: str
    events: int  # how many
    addresses: Addresses
    sizes: Longs
    streams: Indices  # labels
    born: Indices  # the event, or -1 for before the first
    died: Indices  # the event, or `events` for never
    origin_of: Indices  # into `origins`
    origins: list[Origin]
    times: Longs | None = None  # of each event, never falling; None if the file has none
    process: int = 0  # its number in the job
    pid: int | None = None
    name: str | None = None  # of the process
    dropped: int = 0  # events lost before the first
    folded: int = 0  # old events that were left out, with no change to any peak
    # From event `reserved_at[i]` on, `reserved[i]` bytes are reserved. The first event is -1.
    reserved_at: Longs = attrs.Factory(lambda: np.full(1, -1, np.int64))
    reserved: Longs = attrs.Factory(lambda: np.zeros(1, np.int64))
    step_times: Longs = attrs.Factory(_no_longs)  # of the process's optimizer steps, rising
    mapped: list[Mapped] = attrs.Factory(list)  # on cpu only
    failures: list[Failure] = attrs.Factory(list)
    gaps: Longs = attrs.Factory(_no_longs)  # at the end: free ranges beside live blocks
    idle: int = 0  # at the end: bytes in wholly free segments
    warnings: list[str] = attrs.Factory(list)

    def allocated(self, sizes: Longs | None = None) -> Longs:
        """Bytes before the first event, and after each, perhaps if the blocks had other sizes."""
        sizes = self.sizes if sizes is None else sizes
        changes = np.zeros(self.events + 2, np.int64)
        np.add.at(changes, self.born + 1, sizes)
        np.subtract.at(changes, self.died + 1, sizes)
        return np.cumsum(changes, out=changes)[:-1]

    def live_after(self, event: int) -> Mask:
        return (self.born <= event) & (self.died > event)

    def groups(self, grouping: str) -> tuple[list[str], Indices]:
        """For one of GROUPINGS: printable names, and each block's index among them."""
        names: dict[str, int] = {}
        numbers = [names.setdefault(origin.name(grouping), len(names)) for origin in self.origins]
        return list(names), np.array(numbers, np.int32)[self.origin_of]

    def mapped_after(self, event: int) -> list[Mapped]:
        """Those announced at any time, and not gone before the event."""
        if event < 0 or self.times is None:
            return self.mapped
        time = int(self.times[event])
        return [each for each in self.mapped if each.until is None or each.until >= time]

    def moves(self) -> tuple[Indices, Indices]:
        """In order, `n` for the birth of block n and `~n` for its death; and the event of each."""
        freed = np.flatnonzero(self.died < self.events).astype(np.int32)
        moves = np.concatenate([~freed, np.arange(len(self.born), dtype=np.int32)])
        events = np.concatenate([self.died[freed], self.born])
        order = np.argsort(events, kind="stable")  # a death goes before a birth at one event
        return moves[order], events[order]


class Site(NamedTuple):
    """A place in the program that allocates."""

    kind: str  # python, native, imports, or blocks for those of our pools
    origin: Origin
    is_storage: bool = False  # Python's large blocks, such as the items of a list


class Detail(NamedTuple):
    """What the analysis needs of a process at one moment. docs/formats.md has the meanings."""

    heap: int
    own: int
    inherited: int
    busy: int
    copied: int
    sites: dict[Site, int]  # estimated bytes


class Death(NamedTuple):
    """A process that a signal has ended."""

    time: int
    pid: int
    signal: int
    by_oom_killer: bool = False


class JobSample(NamedTuple):
    """The whole job at one moment, as the system counts it."""

    time: int
    used: int
    limit: int | None
    processes: list[dict[str, Any]]  # `pid`, `name` and the bytes of each of PARTS
    container: dict[str, int]  # what else counts in `used`
    spill: dict[str, Any] | None = None  # the fields of SpillStats
    details: dict[int, Detail] = {}  # by pid  # noqa: RUF012


@attrs.define(eq=False)
class Trace:
    """A whole file."""

    histories: list[History]  # process 0 first
    start: int | None = None  # nanoseconds since 1970
    last_event: int | None = None  # the time of the newest event in any process
    cut_short: bool = False  # the run was killed, or is still going
    error: int = 0  # the errno that stopped the recording early
    warnings: list[str] = attrs.Factory(list)  # a history has its own besides
    job: list[JobSample] = attrs.Factory(list)  # in order of time
    peak: JobSample | None = None  # as the run's own summary has it
    ending: list[str] = attrs.Factory(list)  # what the supervisor said of a kill
    place: str | None = None  # the only one that is wanted
    is_summary: bool = False  # then `job` has only the peak and the end
    status: int | None = None  # the command's, or minus its signal
    deaths: list[Death] = attrs.Factory(list)  # in order of time
    left_out: int = 0  # small processes that ended long ago

    @property
    def end(self) -> int:
        return max(self.last_event or 0, self.job[-1].time if self.job else 0)

    def names(self) -> dict[int, str]:
        """Of the processes, by pid."""
        found = {each["pid"]: each["name"] for sample in self.job for each in sample.processes}
        return found | {h.pid: h.name for h in self.histories if h.pid and h.name}


def empty_history(place: str, pid: int, name: str) -> History:
    none = np.zeros(0, np.int32)
    blocks = np.zeros(0, np.uint64), _no_longs(), none, none, none, none
    return History(place, 0, *blocks, [], pid=pid, name=name)


def plausible(values: list[int]) -> Longs:
    """A damaged journal's figures can be negative, and their sums can overflow."""
    return np.array([min(max(value, 0), 1 << 56) for value in values], np.int64)


def totals(groups: NDArray[np.integer], values: Longs, count: int) -> Longs:
    """The sum of the values in each group. Unlike `bincount`, it is exact."""
    sums = np.zeros(count, np.int64)
    np.add.at(sums, groups, values)
    return sums
