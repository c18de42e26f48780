"""When a training run has to save and stop. The callbacks for each framework share this."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import attrs
import psutil
import torch
import torch.distributed as dist

import memory
from memory._native import job
from memory._native.signals import Ignoring
from memory._native.watch import container_size
from memory.interface.sizes import Size, format_size, parse_size

T = TypeVar("T")
MiB = 1 << 20


@attrs.frozen(kw_only=True)
class Reading:
    """A job at the end of a step."""

    level: int  # what it uses, less its caches
    transient: int  # how far above that it went during the step
    limit: int
    copies: int = 1  # how many jobs like it take from the same room


class Forecast:
    """Tells from one job's readings whether it can afford another step."""

    def __init__(self, first: Reading) -> None:
        self._record = first.level
        self._mark = first.level  # the level at the last rise that was more than noise
        self._rises = 0
        self._transient = 0  # not the first step's, which may have run a compiler
        self._last_jump = 0
        self._largest_jumps = [0, 0]

    def reason_to_stop(self, now: Reading, checkpoint_need: Callable[[], int]) -> str | None:
        self._transient = max(self._transient, now.transient)
        jump = max(now.level - self._record, 0)
        previous, self._last_jump = self._last_jump, jump
        if not jump:
            return None  # it has been here before, and went on
        self._record = now.level
        self._largest_jumps = sorted([*self._largest_jumps, jump])[1:]
        if now.level > self._mark + max(8 * MiB, now.level // 200):
            self._mark = now.level
            self._rises += 1
        if not self._rises:
            return None
        if self._rises == 1:
            # One rise is no trend, so it counts only if the steps themselves no longer fit.
            growth, margin, need = 0, 0, self._transient
        else:
            # The second largest jump is one that has come twice. A steady leak counts double,
            # which allows for one that speeds up.
            growth = now.copies * (self._largest_jumps[0] + min(jump, previous))
            margin = 16 * MiB + now.limit // 100
            need = max(now.copies * self._transient, checkpoint_need())
        if now.level + growth + need + margin <= now.limit:
            return None
        return (
            f"the job has grown to {format_size(now.level)} of {format_size(now.limit)}, and one "
            f"more step and a checkpoint may take {format_size(growth + need + margin)}"
        )


class Lookout:
    """Follows the jobs around this process for the length of one training run."""

    def __init__(self, device: torch.device, local_ranks: int, reserve: int | None) -> None:
        if job.is_in_job():
            memory.init()
        else:
            memory.init(job=True)
        self._device = device
        self._local_ranks = local_ranks
        self._reserve = reserve
        self._container = container_size()
        # Without a supervisor above them, the ranks may each have a job of their own.
        self._jobs_in_container = 1 if job.supervisors() else local_ranks
        self._forecasts: dict[int, Forecast] = {}
        self._scope = ExitStack()
        self._step = self._scope.enter_context(memory.measure("cpu"))
        memory.job_stats()  # a full sample, so that a later one is not taken for growth
        job.look_at_jobs()  # forgets the peak of loading

    def close(self) -> None:
        self._scope.close()

    def reason_to_stop(self, checkpoint_need: Callable[[], int]) -> str | None:
        """Every rank calls it at the end of each optimizer step, and gets the same answer."""
        # A rank that is still in its step would make the job's level look higher than it is.
        self._on_any_rank(False)
        reason = self._own_reason(lambda: self._need(checkpoint_need))
        if not self._on_any_rank(reason is not None):
            return None
        return next(each for each in gather(reason) if each is not None)

    def _need(self, checkpoint_need: Callable[[], int]) -> int:
        return checkpoint_need() if self._reserve is None else self._reserve

    def _own_reason(self, checkpoint_need: Callable[[], int]) -> str | None:
        reason = None
        for number, reading in enumerate(self._read()):
            if number in self._forecasts:
                reason = self._forecasts[number].reason_to_stop(reading, checkpoint_need) or reason
            else:
                self._forecasts[number] = Forecast(reading)
        return "the job has passed its soft limit" if memory.past_soft_limit() else reason

    def _read(self) -> Iterator[Reading]:
        self._scope.close()
        in_pool = self._step.peak - max(self._step.delta, 0)
        self._step = self._scope.enter_context(memory.measure("cpu"))
        for used, cached, high, limit in job.look_at_jobs():
            level = max(used - cached, 0)
            # `high` has the caches in it, and may have missed a short peak.
            bound = self._local_ranks * in_pool + max(high - used, 0)
            transient = max(in_pool, min(high - level, bound))
            if limit is None:
                # Other processes have their part of the container too.
                within_reach = min(self._container, used + memory.usage("cpu").free)
                yield Reading(
                    level=level,
                    transient=transient,
                    limit=within_reach - self._container * 3 // 100,
                    copies=self._jobs_in_container,
                )
            else:
                yield Reading(level=level, transient=transient, limit=limit)

    def _on_any_rank(self, flag: bool) -> bool:
        if not _is_distributed():
            return flag
        count = torch.tensor(int(flag), device=self._device)
        dist.all_reduce(count)
        return bool(count)


def parse_reserve(reserve: Size | None) -> int | None:
    return None if reserve is None else parse_size(reserve, "reserve")


def gather(value: T) -> list[T]:
    """Each rank's value."""
    if not _is_distributed():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def weights(model: torch.nn.Module) -> list[torch.Tensor]:
    """Not from `state_dict`, which in a sharded model needs every rank."""
    return [*model.parameters(), *model.buffers()]


def optimizer_state(optimizers: Iterable[torch.optim.Optimizer]) -> list[torch.Tensor]:
    states = [state for each in optimizers for state in getattr(each, "state", {}).values()]
    values = [value for state in states if isinstance(state, dict) for value in state.values()]
    return [value for value in values if isinstance(value, torch.Tensor)]


def sizes(tensors: Iterable[torch.Tensor], *, off_host: bool = False) -> list[int]:
    return [t.numel() * t.element_size() for t in tensors if not (off_host and t.is_cpu)]


def is_in_memory(folder: str | os.PathLike[str]) -> bool:
    """Whether files there take memory, as on a tmpfs. The folder need not exist yet."""
    if "://" in os.fspath(folder):
        return False
    kind, path = None, Path(folder).resolve()
    with Ignoring(OSError):
        for mount in sorted(psutil.disk_partitions(all=True), key=lambda m: len(m.mountpoint)):
            if path.is_relative_to(mount.mountpoint):
                kind = mount.fstype
    return kind in ("tmpfs", "ramfs")
