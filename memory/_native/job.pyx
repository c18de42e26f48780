"""This process in its jobs. Where there are several, the figures are the innermost's."""

from cython.operator cimport dereference
from libc.stdint cimport uint64_t as u64
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from memory._native.cpp cimport job as core
from memory._native.checks cimport check_errno, decode, encode
from memory._native.pool cimport begin_stack_use
from memory._native.tags cimport limit_or_none


cdef vector[shared_ptr[core.JobLink]] links():
    cdef core.LinksInUse present
    return dereference(present)


def found_job(str name):
    """Starts a job that this process watches, and gives its address."""
    cdef core.JobAddress address
    check_errno(core.membership.found(encode(name), address))
    return address.pid, address.started, address.thread, address.descriptor


def join_job(tuple address, str name):
    cdef core.JobAddress wanted
    cdef string own = encode(name)
    cdef int error
    wanted.pid, wanted.started, wanted.thread, wanted.descriptor = address
    with nogil:
        error = core.membership.join(wanted, own)
    check_errno(error)


def leave_jobs():
    with nogil:
        core.membership.leave()


def is_in_job():
    return not links().empty()


def supervisors():
    """For each job that is under `run`, from the outermost: the supervisor's pid, its settings,
    whether it has set a limit of either kind, and whether it records."""
    cdef core.JobTable* table
    found = []
    for link in links():
        table = &link.get().table()
        if table.is_supervised:
            lowest = min(table.ceilings[<int>core.LIMIT], table.ceilings[<int>core.SOFT_LIMIT])
            found.append((
                table.founder, decode(table.settings.read()), lowest != core.UNLIMITED,
                table.hub.is_open.load(),
            ))
    return found


def record_with_stacks():
    begin_stack_use()


def name_process(str name):
    core.membership.rename(encode(name))


def set_job_level(bint soft, limit, bint is_first):
    """Gives the level that holds now."""
    cdef u64 nbytes = core.UNLIMITED if limit is None else limit
    cdef core.Level which = core.SOFT_LIMIT if soft else core.LIMIT
    with nogil:
        nbytes = core.membership.set_level(which, nbytes, is_first)
    return limit_or_none(nbytes)


def job_limit():
    """The lowest of all its jobs, or None."""
    cdef u64 lowest = core.UNLIMITED
    for link in links():
        lowest = min(lowest, link.get().table().level(core.LIMIT))
    return limit_or_none(lowest)


def spill_folder():
    """That of the innermost job that has one, or else empty."""
    found = b""
    for link in links():
        found = <bytes>link.get().table().spill_folder.read() or found
    return found


def set_spill_folder(bytes folder):
    """For the processes that join from now on."""
    cdef vector[shared_ptr[core.JobLink]] present = links()
    if not present.empty():
        present.back().get().table().spill_folder.write(folder)


def tell_obstacle(str text):
    cdef string own = encode(text)
    with nogil:
        core.membership.tell_obstacle(own)


def say_goodbye(str closing):
    cdef string own = encode(closing)
    with nogil:
        core.membership.say_goodbye(own)


def follow_arrow(u64 pool, u64 read, u64 release):
    core.membership.follow_arrow(<void*>pool, <core.ReadArrow>read, <core.ReleaseArrow>release)


def sample_job():
    """The figures as JSON, or None outside a job."""
    cdef vector[shared_ptr[core.JobLink]] present = links()
    if present.empty():
        return None
    with nogil:
        present.back().get().ask(core.SAMPLE)
    return decode(present.back().get().table().figures.read())


def look_at_jobs():
    """By the kernel's counters, which is quick. For each job: what it uses, how much of that is
    cached, the most that it has used since the last call, and its limit."""
    cdef core.JobLink* each
    cdef u64 cached
    found = []
    for link in links():
        each = link.get()
        with nogil:
            each.ask(core.LOOK)
            cached = core.membership.cached_in(each[0])
        limit = limit_or_none(each.table().level(core.LIMIT))
        found.append((each.table().estimate(), cached, each.take_high(), limit))
    return found
