# This process in its job, and the journal that the job's processes write.


cdef int check_errno(int error) except -1:
    if error:
        raise OSError(error, os.strerror(error))
    return 0


cdef string encode(str text):
    return text.encode("utf-8", "replace")


def join_job(int descriptor, str name):
    """Starts a job, or with a descriptor of its file joins one. Gives this process's own."""
    check_errno(core.membership.join(descriptor, encode(name)))
    for address in host_ledgers:
        (<core.Ledger*><u64>address).enter_job()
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


def job_headroom():
    if set_job_limit(None, False) is None:
        return core.UNLIMITED
    job = read_job()
    if job["limit"] is None:
        return core.UNLIMITED
    return max(job["limit"] - job["used"] + job["cached"] - (4 << 20), 0)


def open_journal(int descriptor, str name):
    """Takes over a descriptor of an empty file or of a journal, and records with stacks."""
    check_errno(core.journal.open(descriptor, encode(name)))
    begin_stack_use()


def journal_descriptor():
    """-1 if there is no journal, or the program has closed its file."""
    return core.journal.descriptor()


def end_journal():
    """For all its processes."""
    core.journal.end()
    core.end_stack_use()
