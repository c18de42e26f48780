"""One run, from before the command starts to its exit status."""

from __future__ import annotations

import json
import os
import select
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from _device_memory.startup import SUPERVISOR
from memory._errors import BackendError
from memory._native.signals import Ignoring
from memory._native.watch import Watch, become_supervisor
from memory.job import inheritance
from memory.job.supervisor import child, words
from memory.job.supervisor.command import Command
from memory.job.supervisor.summary import Summary
from memory.recording import outputs
from memory.recording.owners import as_text

if TYPE_CHECKING:
    from memory.job.supervisor.recording import Recording

_LAST_MOMENT = 0.3  # seconds


class Plan(NamedTuple):
    command: Command
    switches: list[str]  # of install(), for every member
    limit: int | None  # on the first Python's cpu
    job_limit: int | None
    soft_limit: int | None
    soft_signal: int
    spill: str | None
    summary: Path | None
    record: Path | None
    most_events: int


def say(text: str) -> None:
    """Nobody may be reading any more, and that must not change the exit status."""
    rank = "" if inheritance.rank() is None else f" (rank {inheritance.rank()})"
    with Ignoring(OSError):
        os.write(2, f"memory{rank}: {text}\n".encode(errors="backslashreplace"))


def supervise(plan: Plan) -> NoReturn:
    """It raises only before the command has started."""
    child.fill_standard_descriptors()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    become_supervisor(SUPERVISOR)
    summary, recording = _claim_files(plan)
    settings = json.dumps({"switches": plan.switches, "limit": plan.limit})
    try:
        spill = os.fsencode(plan.spill or "")
        watch = Watch(plan.job_limit, plan.soft_limit, recording is not None, settings, spill)
    except OSError as error:
        raise BackendError(f"the job cannot be followed: {error}") from None
    if summary is not None:
        summary.prepare(watch)
    if recording is not None:
        recording.prepare(watch)

    environment = child.original_environment()
    if watch.address[3] >= 0:
        inheritance.hand_down_job(environment, watch.address, recording is not None)
    else:
        say("warning: no process can join the job, since no file can be made for it in memory")
    streams = (outputs.descriptor_of(path) for path in (plan.summary, plan.record) if path)
    address = ".".join(map(str, watch.address))
    command = child.Child(plan.command, environment, address, [n for n in streams if n is not None])
    watch.set_children(command.pid, plan.soft_signal, command.keeper)
    if summary is not None:
        summary.start(watch)
    if recording is not None:
        recording.start()

    obstacles = _Obstacles(watch)
    status = command.wait(obstacles.tell)
    try:
        was_killed = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL
        if summary is not None:
            summary.stop()
        watch.stop(command.pid if was_killed else 0)
        obstacles.tell()
        _sum_up(watch, command, status, summary, recording)
    except Exception as error:  # the command's status matters more
        say(f"the run could not be summed up: {error!r}")
    child.end_likewise(status)


def _claim_files(plan: Plan) -> tuple[Summary | None, Recording | None]:
    summary = None if plan.summary is None else Summary(plan.summary, say)
    if plan.record is None:
        return summary, None
    from memory.job.supervisor.recording import Recording

    try:
        return summary, Recording(plan.record, plan.most_events, say)
    except Exception:
        if summary is not None:
            summary.file.discard_if_unused()
        raise


def _sum_up(
    watch: Watch,
    command: child.Child,
    status: int,
    summary: Summary | None,
    recording: Recording | None,
) -> None:
    history = json.loads(watch.history())
    ending = list(words.ending(history, status, command.pid))
    if recording is not None:
        recording.end(history, status, ending)
    if summary is not None and not summary.file.is_stream:
        summary.finish(history, status)
    command.allow_interruption()
    records_or_limits = recording is not None or history["peak"]["limit"] is not None
    history["left_running"] = _still_running(history) if records_or_limits else 0
    for line in (*ending, *words.describe(history, records_or_limits)):
        say(line)
    if summary is not None and summary.file.is_stream:
        summary.finish(history, status)
    if recording is not None:
        recording.finish_for_viewer()
    for line in words.closings(watch.closings(), history["peak"]):
        say(line)


def _still_running(history: dict[str, Any]) -> int:
    """A helper that ends with its parent, such as multiprocessing's tracker, gets a moment."""
    left, deadline = int(history["left_running"]), time.monotonic() + _LAST_MOMENT
    for process in history["last"]["processes"] if left else ():
        try:
            descriptor = os.pidfd_open(process["pid"])
        except (OSError, AttributeError) as error:  # an old kernel or Python cannot tell
            left -= isinstance(error, ProcessLookupError)
            continue
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        left -= len(poll.poll(1000 * max(deadline - time.monotonic(), 0)))
        os.close(descriptor)
    return left


class _Obstacles:
    """What keeps members from being counted in full. Each cause is told once."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._causes: set[str] = set()

    def tell(self) -> None:
        for text in self._watch.take_obstacles():
            if (cause := text.partition("): ")[2]) not in self._causes:
                self._causes.add(cause)
                say(f"warning: {as_text(text, 1000)}")
