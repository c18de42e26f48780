"""The places shared and disk: their page source, and leases that other processes may hold too."""

cimport cython
from cpython.ref cimport Py_INCREF
from libc.errno cimport EBADF
from libc.stdint cimport uint64_t as u64

from memory._native.cpp cimport shared as core
from memory._native.checks cimport check_errno, decode, exiting
from memory._native.handles cimport Allocation, handle_at, new_allocation
from memory._native.leases cimport Lease, Source
from memory._native.pages cimport Pages
from memory._native.pool cimport Pool, keep_for_good
from memory._native.signals cimport hand_over


@cython.final
@cython.no_gc
cdef class SharedPages(Pages):
    """Pages of an unnamed file in `folder`, or else in RAM, for one SharedPool."""

    def __cinit__(self, bytes folder=b""):
        self.c = new core.SharedPages(folder)


@cython.final
@cython.no_gc
cdef class Hold:
    """The `owner` of a shared block's lease."""

    cdef core.Hold* c

    def __cinit__(self):
        self.c = new core.Hold()

    def __dealloc__(self):
        if not exiting():  # when other threads may still be at work on the block
            del self.c

    def send(self):
        """A ticket, which holds the block until it is received, and a descriptor of its file."""
        cdef int descriptor = -1
        cdef core.Ticket t
        check_errno(self.c.send(t, descriptor))
        return as_numbers(t), descriptor

    def identify(self):
        """Likewise, but the ticket holds nothing, and is good while anyone holds the block."""
        cdef int descriptor = -1
        cdef core.Ticket t = self.c.identify(descriptor)
        return as_numbers(t), descriptor


cdef tuple as_numbers(const core.Ticket& t):
    return t.token, t.record, t.generation, t.seat, t.epoch, t.slot, t.serial


cdef core.Ticket as_ticket(tuple numbers) except *:
    cdef core.Ticket t
    t.token, t.record, t.generation, t.seat, t.epoch, t.slot, t.serial = numbers
    return t


@cython.final
@cython.no_gc
cdef class SharedPool(Source):
    """Hands out the blocks of `pool`, and counts those of other processes in `counting`.

    With no `pool` it only receives.
    """

    cdef Pool pool, counting
    cdef core.SharedPages* pages

    def __init__(self, Pool counting not None, Pool pool=None):
        Source.__init__(self, counting.place, counting.backend)
        self.pool, self.counting, counting.c.borrows = pool, counting, True
        Py_INCREF(counting)
        if pool is not None:
            self.pages = <core.SharedPages*>(<SharedPages?>pool.pages).c
            self.pages.pool = pool.c
            keep_for_good(pool)

    def empty(self):
        return new_allocation(self.counting, None)

    def set_idle_seconds(self, seconds):
        self.pages.idle_seconds.store(-1 if seconds is None else seconds)

    def take(self, u64 nbytes):
        """A block of 1 byte or more, or None if there is no room."""
        return self.reach(nbytes, core.Reach.Cache) or self.reach(nbytes, core.Reach.Source)

    def take_cached(self, u64 nbytes):
        return self.reach(nbytes, core.Reach.Cache)

    def take_gap(self, u64 nbytes):
        return self.reach(nbytes, core.Reach.Gaps)

    cdef Allocation reach(self, u64 nbytes, core.Reach reach):
        cdef Hold hold = Hold()
        cdef bint taken
        if reach == core.Reach.Cache:
            taken = hold.c.allocate(self.pages[0], nbytes, reach)
        else:
            with nogil:
                taken = hold.c.allocate(self.pages[0], nbytes, reach)
        return self.lease_out(hold) if taken else None

    def growing_pool(self, Lease lease not None):
        return self.pool if (<Hold?>lease.owner).c.is_sole() else None

    def is_held(self, tuple numbers):
        """Whether the block of a ticket that this process sent has not been freed since."""
        return core.is_held(as_ticket(numbers))

    def take_failure(self):
        """The errno of the last failure to open or extend the file, once; else 0."""
        return self.pages.failure.exchange(0)

    def receive(self, tuple numbers, bint may_be_sent, int descriptor=-1):
        """A handle on a ticket's block. None if it needs a descriptor, which stays the caller's."""
        cdef core.Ticket ticket = as_ticket(numbers)
        cdef Hold hold = Hold()
        cdef int error = hold.c.receive(ticket, descriptor, self.counting.c[0], may_be_sent)
        if descriptor >= 0:
            core.collect_shared()  # so that the files of workers that have ended do not pile up
            core.start_collector()
        elif error == EBADF:
            return None
        check_errno(error)
        return handle_at(hold.c.addresses.start) or self.lease_out(hold)

    cdef Allocation lease_out(self, Hold hold):
        cdef Allocation allocation = new_allocation(self, None)
        cdef Lease lease = allocation.lease
        lease.owner, lease.block, lease.address = hold, hold.c.block, hold.c.addresses.start
        lease.nbytes = allocation.size = hold.c.addresses.end - hold.c.addresses.start
        lease.note_export()  # so that `receive` finds it
        return allocation

    cdef void take_back(self, Lease lease) noexcept:
        if lease.streams is not None:
            if (<Hold>lease.owner).c.is_sole():
                core.make_pending(<core.Block*>lease.block)
            hand_over(self.counting.reuse.defer, lease.owner, (None, lease.streams, False))
        lease.owner = None  # ahead of the lease's callbacks


def collect_shared():
    """Frees the blocks that other processes have dropped, now and not at the collector's look."""
    with nogil:
        core.collect_shared()


def has_unread_messages():
    return core.has_unread_messages()


def check_sharing():
    """Raises OSError if this system cannot share memory in this way."""
    check_errno(core.try_sharing())


def disk_room(bytes folder):
    return core.disk_room(folder)


def why_not_a_disk(bytes folder):
    """Empty if the folder will do."""
    return decode(core.why_not_a_disk(folder))
