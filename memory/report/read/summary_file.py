"""Reads what `run --summary` wrote, as a trace that has the job's figures and no blocks."""

from __future__ import annotations

import json
import re
import signal

from memory._errors import FormatError
from memory.recording.owners import as_text
from memory.report.read.history import Trace
from memory.report.read.journal_notes import job_sample, oom_kills

MOST_BYTES = 64 << 20
_START = re.compile(
    rb'[\xef\xbb\xbf\xfe\xff]*\s*\{.*"(processes|unattributed|complete)"', re.DOTALL
)


def may_be_one(head: bytes) -> bool:
    return bool(_START.match(head.replace(b"\0", b"")))


def read(data: bytes) -> Trace:
    try:
        summary = json.loads(data)
        peak, last = (
            job_sample({"time": 0} | each) for each in (summary, summary.get("last", summary))
        )
        trace = Trace([], job=[peak, last], peak=peak, is_summary=True)
        trace.cut_short = not summary.get("complete", True)
        trace.deaths = oom_kills(summary)
        trace.ending = [
            f"the OOM killer ended {as_text(each['name'])} (pid {death.pid})"
            for each, death in zip(summary.get("oom_kills") or (), trace.deaths, strict=True)
        ]
        if (name := summary.get("signal")) and not (trace.deaths and name == "SIGKILL"):
            trace.ending.append(f"the command was ended by {signal.Signals[name].name}")
        if type(status := summary.get("status")) is int:
            trace.status = status
        elif name:
            trace.status = -signal.Signals[name]
    except KeyError as error:
        raise FormatError(f"it is JSON, and no summary of ours: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(f"it is a damaged summary: {error}") from None
    return trace
