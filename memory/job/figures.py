"""The job's figures."""

from __future__ import annotations

import json

from memory._errors import StateError
from memory._native import job as native
from memory.interface.records import JobStats, ProcessStats, SpillStats


def job_stats() -> JobStats:
    if (text := native.sample_job()) is None:
        raise StateError("job_stats() needs memory.init(job=True), or `device-memory run`")
    job = json.loads(text)
    del job["time"]
    job["spill"] = job["spill"] and SpillStats(**job["spill"])
    return JobStats(**job | {"processes": tuple(ProcessStats(**each) for each in job["processes"])})
