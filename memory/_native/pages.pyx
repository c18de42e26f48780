"""The page sources, and ranges of host addresses."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint64_t as u64

from memory._native.cpp cimport pool as core
from memory._native.checks cimport exiting
from memory._native.signals cimport hand_over


cdef core.Range between(u64 start, u64 end) noexcept nogil:
    cdef core.Range result
    result.start, result.end = start, end
    return result


@cython.no_gc
cdef class Pages:
    """A page source: where a pool's memory comes from."""

    def __dealloc__(self):
        if not exiting():
            del self.c


@cython.final
@cython.no_gc
cdef class HostPages(Pages):
    """Private host memory, by the page."""

    def __cinit__(self, str huge_pages):
        cdef core.HugePages mode = core.HugePages.Auto
        if huge_pages != "auto":
            mode = core.HugePages.Always if huge_pages == "always" else core.HugePages.Never
        self.c = new core.HostPages(mode)
        self.grows_unasked = True


@cython.final
@cython.no_gc
cdef class MadeUpPages(Pages):
    """Whole segments of a device that has a capacity and no memory."""

    def __cinit__(self, u64 capacity):
        self.c = new core.MadeUpPages(capacity)

    @property
    def room(self):
        return (<core.MadeUpPages*>self.c).room()


@cython.final
@cython.no_gc
cdef class BackendPages(Pages):
    """Whole segments from Python, for one pool. The pool holds the interpreter lock as it calls:

    `supplier.reserve(least, wanted)`, for a segment with an `address` and `nbytes`, or None;
    `supplier.release(segment, ticket)`. The segment counts as reserved while the ticket lives.
    """

    def __cinit__(self, supplier):
        self.supplier, self.pool = supplier, <PyObject*>None
        self.c = new core.CallbackPages(<void*>self, reserve_segment, release_segment)


cdef core.Segment reserve_segment(void* context, u64 least, u64 wanted) noexcept with gil:
    """An error stays set, for Pool.take_or_grow to raise."""
    cdef core.Segment result
    (<AskSupplier>ask_supplier)(<PyObject*>context, least, wanted, &result)
    return result


ctypedef int (*AskSupplier)(PyObject*, u64, u64, core.Segment*) noexcept


cdef int ask_supplier(PyObject* pages, u64 least, u64 wanted, core.Segment* result) except -1:
    segment = (<BackendPages>pages).supplier.reserve(least, wanted)
    if segment is not None:
        result.address = segment.address
        result.size = segment.nbytes
        result.owner = <void*>segment
        Py_INCREF(segment)
    return 0


cdef void release_segment(void* context, void* owner, core.Block* block) noexcept with gil:
    cdef BackendPages pages = <BackendPages>context
    cdef ReleaseTicket ticket = ReleaseTicket.__new__(ReleaseTicket)
    ticket.block, ticket.pool = block, <object>pages.pool
    segment = <object>owner
    Py_DECREF(segment)
    hand_over(pages.supplier.release, segment, (ticket,))


@cython.final
@cython.no_gc
cdef class ReleaseTicket:
    cdef core.Block* block
    cdef object pool

    def __dealloc__(self):
        if exiting():
            Py_INCREF(self.pool)
        elif self.block != NULL:
            core.finish_release(self.block)


@cython.final
@cython.no_gc
cdef class HostReservation:
    """A range of host addresses, of which the first `committed` bytes may be used.

    Past their last granule any access faults, so that an array on a sleeping Buffer reads no zeros.
    """

    cdef HostPages pages
    cdef core.HostPages* c
    cdef core.Segment segment
    cdef readonly u64 address, committed

    def __cinit__(self, HostPages pages not None, u64 nbytes):
        self.pages, self.c = pages, <core.HostPages*>pages.c
        self.segment.size = core.round_up(nbytes or 1, core.GRANULE)
        self.address = self.segment.address = self.c.map_closed(self.segment.size)
        if not self.address:
            raise MemoryError(f"the system refused {nbytes} bytes of address space")

    def __dealloc__(self):
        if self.address and not exiting():
            self.c.release(self.segment, NULL)

    cdef core.Range span(self, u64 start, u64 end, u64 unit) noexcept nogil:
        start, end = core.round_up(start, unit), core.round_up(end, unit)
        return between(self.address + start, self.address + end)

    def commit(self, u64 nbytes):
        cdef core.Range pages = self.span(self.committed, nbytes, core.SYSTEM_PAGE)
        cdef core.Range granules = self.span(self.committed, nbytes, core.GRANULE)
        if not (self.c.commit(pages) and self.c.open(granules)):
            raise MemoryError(f"the system refused {pages.end - pages.start} bytes")
        self.committed = max(pages.end - self.address, self.committed)

    def decommit(self, u64 keep):
        keep = min(core.round_up(keep, core.SYSTEM_PAGE), self.committed)
        cdef u64 kept_granules = min(core.round_up(keep, core.GRANULE), self.committed)
        with nogil:
            self.c.close(self.span(keep, self.committed, core.GRANULE))
            self.c.decommit(self.span(keep, kept_granules, core.SYSTEM_PAGE))
        self.committed = keep
