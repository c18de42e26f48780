"""`device-memory run`: any command as one job, with its Pythons' tensors and arrays on the pool."""

from __future__ import annotations

import argparse
import os
import re
import signal
from pathlib import Path

from memory._errors import InvalidValueError, StateError
from memory._native.watch import container_size
from memory.interface.options import (
    SPILL_LIMIT,
    Options,
    absolute_folder,
    read_variable,
    setting_for,
)
from memory.interface.place import CPU
from memory.interface.sizes import parse_size
from memory.job import inheritance
from memory.job.supervisor.command import NotStarted, resolve
from memory.job.supervisor.supervise import Plan, say, supervise

HELP = "run a command, account for all its processes, and put its tensors and arrays on the pool"

_MOST_EVENTS = 1 << 28
# Launchers that do not set RANK: a process's number, and how many there are.
_OTHER_RANKS = {"SLURM_PROCID": "SLURM_NTASKS", "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE"}
_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch", "torchrun", "accelerate")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--limit", metavar="SIZE", help="cap a process's CPU tensors and arrays: 8GiB or 50%%")
    add("--job-limit", metavar="SIZE", help="cap the host memory of the whole job: 30GiB or 90%%")
    add("--soft-limit", metavar="SIZE", help="a lower level that refuses nothing: time to save")
    add("--soft-signal", metavar="NAME", help="sent to the command once, at that level: USR1")
    add("--spill", metavar="DIR", help="put the tensors and arrays that do not fit on files there")
    add("--record", metavar="FILE", type=Path, help="record a trace of all processes")
    add("--summary", metavar="FILE", type=Path, help="keep the job's peak and its ending as JSON")
    add(
        "--max-events",
        metavar="N",
        type=int,
        default=1_000_000,
        help="the newest events that torch's viewer gets (default: %(default)s)",
    )
    add("--no-devices", action="store_true", help="do not count ordinary CUDA or XPU tensors")
    add("--no-loaders", action="store_true", help="leave DataLoader batches to torch's own sharing")
    add("-m", dest="module", action="store_true", help="the program is a module")
    add("program", nargs=argparse.REMAINDER, help="a command or a script, and its arguments")


def main(arguments: argparse.Namespace) -> int:
    """It returns only if the command cannot be started."""
    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    try:
        command = resolve(words, arguments.module)
    except NotStarted as error:
        say(str(error))
        return error.status
    _check_variables()
    if (spill := absolute_folder(arguments.spill, "--spill")) is not None:
        _check_folder(spill, "--spill")
        arguments.job_limit = SPILL_LIMIT if arguments.job_limit is None else arguments.job_limit
    limit, job_limit, soft_limit = (
        None if text is None else parse_size(text, flag, container_size)
        for flag, text in (
            ("--limit", arguments.limit),
            ("--job-limit", arguments.job_limit),
            ("--soft-limit", arguments.soft_limit),
        )
    )
    for flag, size in (("--job-limit", job_limit), ("--soft-limit", soft_limit)):
        if size is not None and size < 1 << 20:
            raise InvalidValueError(f"{flag} is only {size} bytes; give a unit, as in 90% or 8GiB")
    if job_limit is not None and soft_limit is not None and soft_limit >= job_limit:
        raise InvalidValueError(
            f"--soft-limit must be below --job-limit {arguments.job_limit}, "
            f"got {arguments.soft_limit}"
        )
    summary, record = (_own_file(path, words) for path in (arguments.summary, arguments.record))
    if record is not None and summary is not None and summary.resolve() == record.resolve():
        raise InvalidValueError(f"--record and --summary both name {arguments.record}")
    if not 1 <= arguments.max_events <= _MOST_EVENTS:
        raise InvalidValueError(
            f"--max-events must be 1 to {_MOST_EVENTS}, got {arguments.max_events}"
        )
    optional = {"devices": not arguments.no_devices, "loaders": not arguments.no_loaders}
    supervise(
        Plan(
            command=command,
            switches=["torch", "numpy", *(name for name in optional if optional[name])],
            limit=limit,
            job_limit=job_limit,
            soft_limit=soft_limit,
            soft_signal=_soft_signal(arguments.soft_signal, soft_limit),
            spill=spill,
            summary=summary,
            record=record,
            most_events=arguments.max_events,
        )
    )


def _check_folder(folder: str, name: str) -> None:
    from memory.shared.folders import check_folder  # which other runs need not load

    check_folder(folder, name)


def _soft_signal(text: str | None, soft_limit: int | None) -> int:
    if text is None:
        return 0
    numbers = {name[3:]: int(each) for name, each in signal.Signals.__members__.items()}
    numbers |= {str(int(each)): int(each) for each in signal.valid_signals()}
    if (number := numbers.get(text.strip().upper().removeprefix("SIG"))) is None:
        raise InvalidValueError(f"--soft-signal must be a signal like USR1 or TERM, got {text!r}")
    if soft_limit is None:
        raise InvalidValueError(f"--soft-signal {text} needs --soft-limit")
    return number


def _check_variables() -> None:
    """So that a bad one stops the run before it starts, and not each Python in it."""
    names = {name for name in os.environ if name.startswith("DEVICE_MEMORY_")}
    if not names - {"DEVICE_MEMORY_CACHE_DIR"}:
        return
    options = Options.from_environment({})
    for name in ("disk_dir", "spill"):
        if (folder := getattr(options, name)) is not None:
            _check_folder(folder, read_variable(name)[0])
    if setting_for(options.strategy, CPU) not in (None, "pool"):
        variable, text = read_variable("strategy")
        raise StateError(f"run needs the strategy 'pool' on cpu, but {variable}={text!r}")


def _own_file(path: Path | None, program: list[str]) -> Path | None:
    """Ranks, and the launchers of several machines, may all be given one name on a shared disk."""
    if path is None:
        return None
    marks = [f"rank{inheritance.rank()}"] if inheritance.rank() is not None else []
    for variable, count in _OTHER_RANKS.items():
        if os.environ.get(variable, "").isdecimal() and os.environ.get(count, "1") != "1":
            marks.append(f"rank{os.environ[variable]}")
    if any(os.path.basename(word) in _LAUNCHERS for word in program[:4]):
        nodes = re.findall(r"--(?:node|machine)[-_]rank[= ](\d+)", " ".join(program))
        marks += [f"node{number}" for number in nodes]
    if marks and (path.is_file() or not path.exists()):
        path = path.with_name(f"{path.stem}.{marks[0]}{path.suffix}")
    return path.absolute()
