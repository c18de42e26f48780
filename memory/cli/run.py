"""`device-memory run`: an unchanged program on the pool, with all its processes as one job."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from memory._errors import BackendError, InvalidValueError, NotInitializedError, StateError
from memory._lifecycle import init_unasked
from memory._native import job as native
from memory.allocators.arena import operator_limits
from memory.cli import summary
from memory.cli.program import own_memory_module
from memory.interface import functions as api
from memory.interface.options import read_variable
from memory.interface.place import CPU, Place
from memory.interface.protocols import Counter
from memory.interface.sizes import format_size, parse_size
from memory.job import membership
from memory.job.descendant import install_on_import, say
from memory.job.figures import job_stats
from memory.job.job_recording import NO_ROOM, JobRecording
from memory.recording import traces

HELP = "run a program with its tensors and arrays on the pool, and account for all its processes"

# Launchers that do not set RANK: a process's number, and how many there are.
_OTHER_RANKS = {"SLURM_PROCID": "SLURM_NTASKS", "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--limit", metavar="SIZE", help="cap a process's CPU tensors and arrays: 8GiB or 50%%")
    add("--job-limit", metavar="SIZE", help="cap the host memory of the whole job: 30GiB or 90%%")
    add("--record", metavar="FILE", type=Path, help="record a trace of all processes")
    add("--summary", metavar="FILE", type=Path, help="write the job at its peak, as JSON")
    add(
        "--max-events",
        metavar="N",
        type=int,
        default=1_000_000,
        help="the newest events that torch's viewer gets (default: %(default)s); `report` gets all",
    )
    add("--no-devices", action="store_true", help="do not count ordinary CUDA or XPU tensors")
    add("--no-loaders", action="store_true", help="leave DataLoader batches to torch's own sharing")
    add("-m", dest="module", action="store_true", help="the program is a module")
    add("program", nargs=argparse.REMAINDER, help="a script and its arguments")


def main(arguments: argparse.Namespace) -> int:
    """Sets everything up for `run_program`."""
    _check(arguments)
    init_unasked()
    _check_strategy()
    if arguments.limit is not None:
        api.set_limit("cpu", arguments.limit)
        operator_limits[CPU] = api.get_limit(CPU) or 0
    if clash := own_memory_module(arguments.program[0], arguments.module):
        say(
            f"warning: {clash} has the name of this library's package, so under `run` the "
            "program's `import memory` gives the library. If the program needs its own, rename it."
        )
        arguments.no_loaders = True  # a spawned worker would not find our code
    atexit.register(_Run(arguments).finish)
    optional = {"devices": not arguments.no_devices, "loaders": not arguments.no_loaders}
    install_on_import(["torch", "numpy", *(name for name in optional if optional[name])])
    return 0


def _check(arguments: argparse.Namespace) -> None:
    if arguments.program[:1] == ["--"]:
        del arguments.program[0]
    if not arguments.program:
        raise InvalidValueError("run needs a script, or -m and a module")
    target = arguments.program[0]
    if not arguments.module:
        if re.fullmatch(r"python[\d.]*|torchrun", os.path.basename(target)):
            raise InvalidValueError(
                f"run takes the place of {target!r}: give it a script, or -m and a module"
            )
        os.stat(target)
    if arguments.record is not None:
        traces.check_max_events(arguments.max_events)
        if (
            arguments.summary is not None
            and arguments.summary.resolve() == arguments.record.resolve()
        ):
            raise InvalidValueError(f"--record and --summary both name {arguments.record}")


def _check_strategy() -> None:
    try:
        with api.install(torch=False, numpy=False):
            pass
    except StateError:
        variable, text = read_variable("strategy")
        raise StateError(f"run needs the strategy 'pool' on cpu, but {variable}={text!r}") from None


class _Run:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._pid, self._max_events = os.getpid(), arguments.max_events
        self._allocated, self._reserved = (api.counter(s, "cpu") for s in ("allocated", "reserved"))
        self._whole_run = api.measure("cpu").__enter__()  # safe from the program's reset_peak
        self._before = self._allocated.current
        name = membership.process_name(arguments.program[0])
        self._follow_job(name, arguments)
        self._summary = _own_file(arguments.summary, arguments.program)
        if self._summary is not None:
            summary.prepare(self._summary, job_stats())
        self._recording = None
        if (path := _own_file(arguments.record, arguments.program)) is not None:
            try:
                self._recording = JobRecording(path, name)
            except OSError as error:
                if error.errno not in NO_ROOM:
                    raise
                say(f"warning: nothing is recorded, and the program goes on: {error.strerror}")

    def _follow_job(self, name: str, arguments: argparse.Namespace) -> None:
        limit = arguments.job_limit
        if limit is not None:
            limit = parse_size(limit, "--job-limit", lambda: api.usage("cpu").total)
        try:
            membership.hold(self, name)
        except BackendError as error:
            if limit is not None or arguments.summary:
                raise
            return say(str(error))
        native.name_process(name)
        native.keep_fullest_moment()
        native.set_job_limit(limit, may_raise=False, is_ceiling=True)

    def finish(self) -> None:
        if os.getpid() != self._pid:
            return
        if native.is_in_job():
            self._sum_up_job()
        if self._recording is not None:
            self._finish_recording(self._recording)
        say(
            f"cpu peak {format_size(self._before + self._whole_run.peak)} allocated, "
            f"{format_size(self._reserved.peak)} reserved; "
            f"{format_size(self._allocated.current)} at exit"
        )
        for place, counter in _device_counters():
            if counter.peak:
                peak, left = format_size(counter.peak), format_size(counter.current)
                say(f"{place} peak {peak} allocated; {left} at exit")

    def _sum_up_job(self) -> None:
        job = job_stats(fullest=True)
        for line in summary.describe(job):
            say(line)
        try:
            if self._summary is not None:
                summary.write(self._summary, job)
        except OSError as error:
            say(f"the summary was not saved: {error}")

    def _finish_recording(self, job_recording: JobRecording) -> None:
        try:
            left_out = job_recording.finish(self._max_events)
        except (OSError, MemoryError) as error:
            return say(f"{job_recording.path} was not finished for torch's viewer: {error!r}")
        note = f"; torch's viewer will not show its oldest {left_out:,} events" if left_out else ""
        say(f"trace saved to {job_recording.path}{note}")


def _own_file(path: Path | None, program: list[str]) -> Path | None:
    """Ranks, and the launchers of several machines, may all be given one name on a shared disk."""
    if path is None:
        return None
    marks = [f"rank{membership.rank()}"] if membership.rank() is not None else []
    for variable, count in _OTHER_RANKS.items():
        if os.environ.get(variable, "").isdecimal() and os.environ.get(count, "1") != "1":
            marks.append(f"rank{os.environ[variable]}")
    if program[0] in ("torch.distributed.run", "torch.distributed.launch"):
        marks += [f"node{n}" for n in re.findall(r"--node[-_]rank[= ](\d+)", " ".join(program))]
    if marks and (path.is_file() or not path.exists()):
        path = path.with_name(f"{path.stem}.{marks[0]}{path.suffix}")
    return path.absolute()


def _device_counters() -> Iterator[tuple[Place, Counter]]:
    if "torch" in sys.modules:  # or else counting the devices would load it
        with contextlib.suppress(NotInitializedError):
            for place in api.places():
                if not place.is_host:
                    yield place, api.counter("allocated", place)
