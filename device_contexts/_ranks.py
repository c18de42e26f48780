"""Many ranks, over torch.distributed."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

import attrs

import memory
from memory import PlaceLike, Record, current_place, format_size, places, set_current

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def set_rank_place(kind: str | None = None) -> memory.Place:
    """Make this rank's device current, going by torchrun's LOCAL_RANK, and return it.

    `kind` defaults to the current one. A lone device serves any rank, since launchers often show
    each rank only its own.
    """
    text = os.environ.get("LOCAL_RANK", "0").strip()
    if not (text.isdecimal() and len(text) < 10):
        raise memory.InvalidValueError(f"LOCAL_RANK must be a whole number, got {text!r}")
    kind = current_place().kind if kind is None else memory.Place(kind).kind
    devices = [place for place in places() if place.kind == kind]
    index = 0 if len(devices) == 1 else int(text)
    if index >= len(devices):
        raise memory.PlaceError(
            f"LOCAL_RANK is {text}, and there are {len(devices)} {kind} devices"
        )
    set_current(devices[index])
    return devices[index]


def _in_use(stats: memory.Stats) -> int:
    return max(stats.allocated, stats.torch_allocated or 0)


@attrs.frozen(repr=False)
class RankStats(Record):
    """Every rank's figures, by rank. `str()` gives a line for the log."""

    ranks: dict[int, memory.Stats]
    """Each rank's `stats`."""
    jobs: dict[int, memory.JobStats] = attrs.field(factory=dict)
    """The `job_stats()` of the ranks that are in a job. Ranks below one `run` share theirs."""

    @property
    def fullest(self) -> int:
        """The rank with the most bytes allocated, torch's own included where it counts them."""
        return max(self.ranks, key=lambda rank: _in_use(self.ranks[rank]))

    def __str__(self) -> str:
        stats = self.ranks[self.fullest]
        job = self.jobs.get(self.fullest)
        return (
            f"rank {self.fullest} is the fullest of {len(self.ranks)}: "
            f"{format_size(_in_use(stats))} allocated on {stats.place}"
        ) + ("" if job is None else f"; its job uses {format_size(job.used)} of host memory")


def gather_stats(place: PlaceLike | None = None, group: ProcessGroup | None = None) -> RankStats:
    """The counters of all ranks. It is a collective, so every rank of the group must call it."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        raise memory.StateError("gather_stats() needs torch.distributed.init_process_group() first")
    if dist.get_rank(group) < 0:
        raise memory.StateError(f"rank {dist.get_rank()} is not in the group given")
    mine: memory.Stats | str
    try:
        mine = memory.stats(current_place() if place is None else place)
    except memory.Error as error:  # raising here would leave the other ranks waiting
        mine = str(error)
    job = None
    with contextlib.suppress(memory.StateError):  # it is in none
        job = memory.job_stats()
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, (dist.get_rank(), mine, job), group=group)
    for rank, stats, _ in gathered:
        if isinstance(stats, str):
            raise memory.StateError(f"rank {rank} could not read its counters: {stats}")
    return RankStats(
        {rank: stats for rank, stats, _ in gathered},
        {rank: job for rank, _, job in gathered if job is not None},
    )
