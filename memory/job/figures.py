"""The job's figures and its limit."""

from __future__ import annotations

from memory._errors import StateError
from memory._native import job as native
from memory.interface.records import JobStats, ProcessStats


def job_stats(fullest: bool = False) -> JobStats:
    """As of now, or of the fullest moment since `native.keep_fullest_moment`."""
    job = native.read_job(fullest)
    if not (job["processes"] and native.is_in_job()):  # another thread may just have left it
        raise StateError("job_stats() needs memory.init(job=True), or `device-memory run`")
    processes = tuple(ProcessStats(**each) for each in job["processes"])
    return JobStats(
        processes=processes,
        resident=sum(each.resident for each in processes),
        used=job["used"],
        peak=job["peak"],
        limit=job["limit"],
    )
