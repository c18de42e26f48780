"""The pages of a Buffer that has addresses of its own: which are committed, and their charge.

To the ledger they are one block at the range's start, wherever they lie in it. That block is as
large as the pages that the back end holds, and is charged as those that are committed. The
difference is *leaving*: decommitted, and still held because a stream may touch it. What a last page
has beyond the capacity is not `allocated`, but counts against limits.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from cython.operator cimport dereference, preincrement
from libc.stdint cimport uint64_t as u64
from libcpp.map cimport map as ordered_map
from libcpp.vector cimport vector
from posix.unistd cimport usleep

from memory._native.cpp cimport pool as core
from memory._native.checks cimport as_size, exiting
from memory._native.extents cimport note_overwritten
from memory._native.handles cimport Allocation
from memory._native.leases cimport Lease, is_paged, paged_leases, start_paging
from memory._native.pages cimport between
from memory._native.pool cimport Pool
from memory._native.signals cimport call_quietly
from memory._native.tags cimport TagSet, open_set

import os

from memory._errors import FreedError, InvalidValueError, StateError, out_of_memory

ctypedef ordered_map[u64, core.RangeSet] RunsByTicket


cdef class PagedRange:
    """A lease's owner, and so it must not hold that lease. Ranges here are offsets in it.

    A subclass has what takes Python: `_before_commit`, `_insist`, `_follow_leaving`,
    `_keep_for_streams`, `_make_way` and `_means_no_room`.
    """

    cdef readonly object handle  # the back end's AddressRange
    cdef readonly u64 address, page_size
    cdef u64 size  # of its addresses, in whole pages
    cdef PyObject* borrowed_lease
    cdef TagSet tags
    cdef core.RangeSet pages  # committed
    cdef core.RangeSet held  # those, and the leaving ones
    cdef RunsByTicket leaving  # those that still wait, by the number of their Departure
    cdef core.RangeSet due  # those that no longer do
    cdef u64 tickets
    # The thread that is calling the back end, or 0. A Departure can end on any thread at any time.
    cdef unsigned long busy

    def __init__(self, handle, u64 address, u64 nbytes):
        """It is charged to the tags that are open now."""
        self.handle, self.address, self.page_size = handle, address, handle.page_size
        self.size, self.tags = self.whole_pages(nbytes or 1), open_set()

    def own(self, Allocation block not None):
        """Once, with the empty block that has it as its owner."""
        cdef Lease lease = block.held()
        self.borrowed_lease = <PyObject*>lease
        start_paging(lease)

    cdef Lease lease(self):
        if not is_paged(self.borrowed_lease) or (<Lease>self.borrowed_lease).owner is not self:
            raise FreedError("this Buffer has been freed")
        return <Lease>self.borrowed_lease

    def block(self):
        """A new handle on all of its capacity."""
        cdef Allocation block = Allocation.__new__(Allocation)
        block.lease = self.lease()
        block.size = block.lease.nbytes
        return block

    @property
    def tag_names(self):
        return self.tags.names

    @property
    def committed(self):
        return self.pages.size()

    cpdef u64 whole_pages(self, u64 nbytes):
        return core.round_up(nbytes, self.page_size)

    def runs(self, u64 end):
        """The committed bytes below `end`, as offsets and lengths."""
        return [(run.start, run.end - run.start) for run in self.pages.within(between(0, end))]

    def set_capacity(self, u64 nbytes):
        """Ahead of `decommit_from`."""
        self.lease().nbytes = nbytes

    def require_committed(self, u64 offset, u64 nbytes, str name):
        for gap in self.pages.gaps(between(offset, offset + nbytes)):
            raise StateError(
                f"{name} includes bytes {gap.start} to {gap.end} of a sparse Buffer, which are not "
                "committed"
            )

    cdef core.Range checked(self, Lease lease, offset, nbytes) except *:
        cdef u64 start = as_size(offset, "offset"), size = as_size(nbytes, "nbytes")
        lease.check_awake()
        if (start | size) & (self.page_size - 1):
            name, value = ("offset", start) if start % self.page_size else ("nbytes", size)
            raise InvalidValueError(
                f"{name} must be a multiple of page_size, {self.page_size}, got {value}"
            )
        if start + size > self.whole_pages(lease.nbytes):
            raise InvalidValueError(
                f"{size} bytes at offset {start} lie beyond this Buffer of {lease.nbytes} bytes"
            )
        return between(start, start + size)

    def commit(self, offset, nbytes, reclaim):
        cdef Lease lease = self.lease()
        cdef vector[core.Range] wanted
        wanted.push_back(self.checked(lease, offset, nbytes))
        if self.take(lease, wanted, lease.nbytes):
            return
        cdef u64 more = wanted[0].end - wanted[0].start - self.pages.size_within(wanted[0])
        if reclaim is False and not self.admits(lease, self.pages.size() + more):
            raise self.refusal(lease, more)
        self._insist([(wanted[0].start, wanted[0].end - wanted[0].start)], None, reclaim)

    cdef object refusal(self, Lease lease, u64 nbytes):
        cdef const core.TagSet* before = self.use_own_tags()
        try:
            cause, message = (<Pool>lease.source).refuse(nbytes, None)
        finally:
            (&core.thread_tags)[0] = before
        return out_of_memory(message, cause)

    def try_commit(self, list runs, capacity):
        """All of them, or none. False if there is no room. With None the capacity stays."""
        cdef Lease lease = self.lease()
        cdef vector[core.Range] wanted
        for offset, nbytes in runs:
            wanted.push_back(between(offset, self.whole_pages(offset + nbytes)))
        return self.take(lease, wanted, lease.nbytes if capacity is None else capacity)

    def missing(self, list runs):
        """The bytes that `try_commit` would add."""
        cdef core.Range run
        cdef u64 total = 0
        for offset, nbytes in runs:
            run = between(offset, self.whole_pages(offset + nbytes))
            total += run.end - run.start - self.pages.size_within(run)
        return total

    cdef bint take(self, Lease lease, vector[core.Range]& wanted, u64 capacity) except -1:
        cdef Pool pool = <Pool>lease.source
        cdef u64 more = 0, fresh = 0, surplus
        for run in wanted:
            more += run.end - run.start - self.pages.size_within(run)
            fresh += run.end - run.start - self.held.size_within(run)
        if not more and capacity == lease.nbytes:
            return True
        if more and not self.admits(lease, self.pages.size() + more):
            return False
        if pool.stream_ordered and more:
            self._before_commit()
        if fresh < more:
            self._follow_leaving()
        surplus = core.surplus_before_growth(pool.c[0], fresh) if fresh else 0
        if surplus:
            self._make_way(surplus)
        self.enter()
        try:
            self.return_due(lease)  # after a failure, the back end may or may not have those
            return self.map_and_charge(lease, wanted, capacity)
        finally:
            self.leave(lease)

    cdef bint map_and_charge(self, Lease lease, vector[core.Range]& wanted, u64 capacity) except -1:
        cdef u64 charge = self.pages.size(), size = self.held.size()
        cdef u64 rounding = self.pages.size_within(between(capacity, self.size))
        cdef vector[core.Range] asked
        cdef bint done = False
        try:
            for run in wanted:
                charge += run.end - run.start - self.pages.size_within(run)
                if run.end > capacity and not self.pages.size_within(between(capacity, run.end)):
                    rounding += run.end - capacity
                for gap in self.held.gaps(run):
                    asked.push_back(gap)
                    size += gap.end - gap.start
                    self.handle.commit(gap.start, gap.end - gap.start)
            done = self.count(lease, size, charge - rounding, rounding)
        except Exception as error:
            if not self._means_no_room(error):
                raise
        finally:
            if not done:
                for gap in asked:
                    self.held.add(gap)
                    self.due.add(gap)
        if done:
            lease.nbytes = capacity
            for run in wanted:
                self.note_committed(run)
        return done

    cdef int note_committed(self, core.Range run) except -1:
        cdef RunsByTicket.iterator ticket = self.leaving.begin()
        self.pages.add(run)
        self.held.add(run)
        self.due.remove(run)
        while ticket != self.leaving.end():
            dereference(ticket).second.remove(run)
            preincrement(ticket)
        return 0

    def decommit(self, offset, nbytes):
        cdef Lease lease = self.lease()
        cdef core.Range run = self.checked(lease, offset, nbytes)
        note_overwritten(lease, run.start, run.end)
        self.give_back(lease, run)

    def decommit_from(self, u64 offset):
        """All the pages that have no byte below `offset`."""
        cdef Lease lease = self.lease()
        self.give_back(lease, between(self.whole_pages(offset), self.size))
        if not self.busy:
            self.recount(lease)

    cdef int give_back(self, Lease lease, core.Range wanted) except -1:
        cdef Departure departure = None
        if not self.pages.size_within(wanted):
            return 0
        if lease.source.stream_ordered or lease.streams is not None or lease.queued is not None:
            departure = Departure.__new__(Departure)
            departure.lease, departure.number = lease, self.tickets
            self.tickets += 1
            self._keep_for_streams(departure)
        self.enter()
        try:
            for run in self.pages.within(wanted):
                if departure is None:
                    self.due.add(run)
                else:
                    self.leaving[departure.number].add(run)
            self.pages.remove(wanted)
            if departure is not None:
                self.recount(lease)
                departure = None  # which ends it, if no stream has it
        finally:
            self.leave(lease)
        return 0

    def end_departure(self, u64 number):
        """A repeat is harmless."""
        if self.leaving.count(number):
            for run in self.leaving[number].within(between(0, self.size)):
                self.due.add(run)
            self.leaving.erase(number)
        if not self.busy:
            self.enter()
            self.leave(self.lease())

    cdef int enter(self) except -1:
        cdef unsigned long thread = PyThread_get_thread_ident()
        if self.busy == thread:
            raise StateError("a Buffer's pages cannot be changed from inside a change to them")
        while self.busy:
            with nogil:
                usleep(20)
            PyErr_CheckSignals()
        self.busy = thread
        return 0

    cdef int leave(self, Lease lease) except -1:
        try:
            return self.return_due(lease)
        finally:
            self.busy = 0

    cdef int return_due(self, Lease lease) except -1:
        """After a failure the next change tries again."""
        while self.due.size():
            runs = self.due.within(between(0, self.size))
            if lease.asleep and lease.stream is None and self.due.size() == self.held.size():
                runs.assign(1, between(0, self.size))  # so that its holes cannot be read either
            try:
                for run in runs:
                    self.handle.decommit(run.start, run.end - run.start)
                    self.due.remove(run)
                    self.held.remove(run)
            finally:
                self.recount(lease)
        return 0

    cdef const core.TagSet* use_own_tags(self) noexcept:
        """Gives what `thread_tags` was."""
        cdef const core.TagSet** current = &core.thread_tags
        cdef const core.TagSet* before = current[0]
        current[0] = &core.NO_TAGS
        if self.tags.c != NULL:
            current[0] = self.tags.c
        return before

    cdef bint admits(self, Lease lease, u64 charge) noexcept:
        cdef const core.TagSet* before = self.use_own_tags()
        cdef bint result = core.is_admitted(
            (<Pool>lease.source).c[0], charge, <core.Block*>lease.block
        )
        (&core.thread_tags)[0] = before
        return result

    cdef void recount(self, Lease lease) noexcept:
        cdef u64 rounding = self.pages.size_within(between(lease.nbytes, self.size))
        self.count(lease, self.held.size(), self.pages.size() - rounding, rounding)

    cdef bint count(self, Lease lease, u64 size, u64 nbytes, u64 rounding) noexcept:
        """False if a limit refuses, which it never does to less."""
        cdef Pool pool = <Pool>lease.source
        cdef core.Block* block = <core.Block*>lease.block
        cdef const core.TagSet* before = self.use_own_tags()
        cdef bint done = True
        if block == NULL and size:
            lease.block = core.adopt_pages(pool.c[0], lease.address, size, nbytes, rounding)
            done = lease.block != NULL
            pool.own_leases += done
        elif size:
            done = core.resize_adopted(block, size, nbytes, rounding)
        elif block != NULL:
            lease.block = NULL
            pool.own_leases -= 1
            core.free_block(block)
        (&core.thread_tags)[0] = before
        return done


@cython.final
@cython.no_gc
cdef class Departure:
    """When it dies, no stream can touch the pages of one decommit."""

    cdef Lease lease
    cdef u64 number

    def __dealloc__(self):
        if not exiting():
            call_quietly(self.lease.owner.end_departure, (self.number,))


def paged_blocks():
    """A handle on each live block that has a PagedRange as its owner."""
    return [(<Lease>lease).owner.block() for lease in paged_leases()]


def unwritten_host_pages():
    """The bytes that `cpu` has committed, and the system has not yet had to give."""
    cdef vector[core.Range] runs
    cdef PagedRange each
    cdef u64 result
    for lease in paged_leases():
        each = (<Lease>lease).owner
        if not (<Lease>lease).source.stream_ordered:
            for run in each.held.within(between(0, each.size)):
                runs.push_back(between(each.address + run.start, each.address + run.end))
    with nogil:
        result = core.unwritten_host_pages(runs)
    return result


def forget_other_threads():
    cdef PagedRange each
    for lease in paged_leases():
        each = (<Lease>lease).owner
        if each.busy != PyThread_get_thread_ident():
            each.busy = 0


os.register_at_fork(after_in_child=forget_other_threads)
