"""Which refusal, if any, ended a run, and which processes were killed."""

from __future__ import annotations

from typing import Any

from memory.recording.owners import signal_name
from memory.report.read.history import Failure, History, Trace

_UNWINDING = 5 * 10**9  # from an error to the last event of a program that dies of it


def fatal_refusal(trace: Trace, history: History) -> Failure | None:
    """The last one, if the program did not get past it."""
    if not history.failures or trace.status == 0:
        return None
    last = history.failures[-1]
    if last.event > history.born.max(initial=-1):
        return last
    if trace.status is None or history.times is None:
        return None
    # Clean-up may allocate, and a loader's worker goes on with its next batch.
    time = history.times[last.event]
    got_past = history.sizes[history.born > last.event].max() >= last.size
    has_stepped = any(each.step_times.max(initial=0) > time + 10**9 for each in trace.histories)
    is_late = time > (trace.last_event or 0) - _UNWINDING
    return last if is_late and not got_past and not has_stepped else None


def deaths(trace: Trace) -> list[dict[str, Any]]:
    names = trace.names() if trace.deaths else {}
    return [
        each._asdict() | {"name": names[each.pid], "signal": signal_name(each.signal)}
        for each in trace.deaths
        if each.pid in names
    ]
