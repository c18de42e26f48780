"""The page sources, and ranges of host addresses."""

cimport cython
from cpython.exc cimport PyErr_Occurred
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint64_t as u64
from libcpp cimport bool as cbool

from memory._native.cpp cimport pool as core
from memory._native.checks cimport exiting
from memory._native.signals cimport call_quietly, hand_over

from memory._errors import InvalidValueError

cdef extern from "Python.h":
    void PyErr_Fetch(PyObject**, PyObject**, PyObject**)
    void PyErr_Restore(PyObject*, PyObject*, PyObject*)


cdef core.HugePages mode_of(str huge_pages) noexcept:
    if huge_pages == "auto":
        return core.HugePages.Auto
    return core.HugePages.Always if huge_pages == "always" else core.HugePages.Never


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
        self.c = new core.HostPages(mode_of(huge_pages))
        self.grows_unasked = True


@cython.final
@cython.no_gc
cdef class MadeUpPages(Pages):
    """A device that has a capacity and no memory. With no page size it has whole segments."""

    def __cinit__(self, u64 capacity, u64 page_size):
        self.c = new core.MadeUpPages(capacity, page_size)

    @property
    def room(self):
        return (<core.MadeUpPages*>self.c).room()


@cython.final
@cython.no_gc
cdef class BackendPages(Pages):
    """Segments from Python, for one pool. The pool holds the interpreter lock as it calls:

    `supplier.reserve(least, wanted)`, for a segment with an `address` and `nbytes`, or None;
    `supplier.release(segment, ticket)`. The segment counts as reserved while the ticket lives.

    With a page size, segments come with no pages. The pool then also calls
    `supplier.commit(address, nbytes)` and `supplier.decommit(address, nbytes)`, which say whether
    they could.
    """

    def __cinit__(self, supplier, u64 page_size=0):
        self.supplier, self.pool = supplier, <PyObject*>None
        self.c = new core.CallbackPages(
            <void*>self, page_size, reserve_segment, release_segment, change_pages
        )


cdef core.Segment reserve_segment(void* context, u64 least, u64 wanted) noexcept with gil:
    """An error stays set, for Pool.take_or_grow to raise."""
    cdef core.Segment result
    if PyErr_Occurred() == NULL:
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


cdef cbool change_pages(void* context, core.Range pages, cbool commits) noexcept with gil:
    """A commit's error stays set, as above, while the pool undoes what it had begun."""
    cdef SetAside error
    cdef bint done = False
    if not commits:
        PyErr_Fetch(&error.kind, &error.value, &error.traceback)
        done = decommit_pages(<BackendPages>context, pages)
        PyErr_Restore(error.kind, error.value, error.traceback)
    elif PyErr_Occurred() == NULL:
        done = (<CommitPages>commit_pages)(<PyObject*>context, pages) > 0
    return done


cdef struct SetAside:
    PyObject* kind
    PyObject* value
    PyObject* traceback


ctypedef int (*CommitPages)(PyObject*, core.Range) noexcept


cdef int commit_pages(PyObject* source, core.Range pages) except -1:
    return (<BackendPages>source).supplier.commit(pages.start, pages.end - pages.start)


cdef bint decommit_pages(BackendPages source, core.Range pages) noexcept:
    """It may run in a destructor."""
    answers = []
    arguments = (answers, source.supplier.decommit, pages.start, pages.end - pages.start)
    call_quietly(note_answer, arguments)
    return answers == [True]


def note_answer(list answers, function, *args):
    answers.append(function(*args))


cdef void release_segment(void* context, void* owner, core.Block* block) noexcept with gil:
    cdef SetAside error
    PyErr_Fetch(&error.kind, &error.value, &error.traceback)
    hand_back(<BackendPages>context, owner, block)
    PyErr_Restore(error.kind, error.value, error.traceback)


cdef void hand_back(BackendPages pages, void* owner, core.Block* block) noexcept:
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
    """An AddressRange on the host: see src/pool/host_reservation.hpp."""

    cdef core.HostReservation* c
    cdef readonly u64 address, page_size
    cdef u64 size

    def __cinit__(self, str huge_pages, u64 nbytes, bint readable_holes):
        self.c = new core.HostReservation(mode_of(huge_pages), nbytes, readable_holes)
        self.address, self.page_size = self.c.range().start, core.SYSTEM_PAGE
        self.size = core.round_up(nbytes or 1, self.page_size)
        if not self.address:
            raise MemoryError(f"the system refused {nbytes} bytes of address space")

    def __dealloc__(self):
        if not exiting():
            del self.c

    @property
    def committed(self):
        return self.c.committed().size()

    cdef core.Range part(self, u64 offset, u64 nbytes) except *:
        cdef u64 rest = self.size - min(offset, self.size)
        if (offset | nbytes) % self.page_size or not 0 < nbytes <= rest:
            raise InvalidValueError(f"a range of {self.size} bytes has no {nbytes} at {offset}")
        return between(self.address + offset, self.address + offset + nbytes)

    def committed_in(self, u64 offset, u64 nbytes):
        return self.c.committed().size_within(self.part(offset, nbytes))

    def commit(self, u64 offset, u64 nbytes):
        if not self.c.commit(self.part(offset, nbytes)):
            raise MemoryError(f"the system refused {nbytes} bytes")

    def decommit(self, u64 offset, u64 nbytes):
        cdef core.Range pages = self.c.range() if nbytes == self.size else self.part(offset, nbytes)
        with nogil:
            self.c.decommit(pages)
