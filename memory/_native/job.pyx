"""This process in its job."""

from libc.stdint cimport uint64_t as u64

from memory._native.cpp cimport job as core
from memory._native.checks cimport check_errno, decode, encode
from memory._native.tags cimport limit_or_none


def join_job(int descriptor, str name):
    """Starts a job, or with a descriptor of its file joins one. Gives this process's own."""
    check_errno(core.membership.join(descriptor, encode(name)))
    return core.membership.descriptor()


def leave_job():
    with nogil:
        core.membership.leave()


def is_in_job():
    return core.job_table.load() != NULL


def name_process(str name):
    core.membership.rename(encode(name))


def set_job_limit(limit, bint may_raise, bint is_ceiling=False):
    """Gives the limit that holds now."""
    cdef u64 nbytes = core.UNLIMITED if limit is None else limit
    return limit_or_none(core.membership.set_limit(nbytes, may_raise, is_ceiling))


def read_arrow_through(u64 function, u64 pool):
    core.membership.arrow_pool.store(<void*>pool)
    core.membership.read_arrow.store(<core.ReadArrow>function)


def keep_fullest_moment():
    core.membership.keeps_fullest.store(True)


def read_job(bint fullest=False):
    """The figures as of a new sample, or those of the fullest moment so far."""
    cdef core.JobFigures job
    cdef core.ProcessFigures* each
    cdef size_t i, k
    with nogil:
        job = core.membership.sample(fullest)
    processes = []
    for i in range(job.processes.size()):
        each = &job.processes[i]
        processes.append({
            "pid": each.pid, "name": decode(each.name), "allocated": each.allocated,
            "resident": each.resident(), "pool": each.pool, "shared": each.shared,
            "mapped_files": each.mapped_files, "other": each.other,
            "arrow": limit_or_none(each.arrow),
            "largest_files": {
                decode(each.files[k].first): each.files[k].second for k in range(each.files.size())
            },
        })
    return {
        "processes": processes, "used": job.used, "peak": job.peak,
        "limit": limit_or_none(job.limit), "cached": job.cached,
    }
