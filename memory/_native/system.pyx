"""Host memory outside any pool, and the container's limits."""

cimport cython
from libc.stdint cimport uint64_t as u64
from libc.stdlib cimport free
from posix.mman cimport MAP_NORESERVE
from posix.stdlib cimport posix_memalign

from memory._native.checks cimport exiting
from memory._native.cpp cimport os as core

import os


@cython.final
cdef class HostRange:
    """Aligned host memory that is freed with this object.

    A `sparse` one is not weighed against the machine's memory. `huge_pages` may be None, which
    leaves them to the system. A `shared` one stays on the same pages in a forked child.
    """

    cdef readonly u64 address, nbytes
    cdef bint mapped

    def __cinit__(
        self, u64 nbytes, u64 alignment, bint sparse=False, huge_pages=None, bint shared=False
    ):
        cdef void* start = NULL
        self.nbytes = core.round_up(nbytes, core.GRANULE if nbytes >= core.GRANULE else alignment)
        self.mapped = shared or self.nbytes >= core.GRANULE
        if self.mapped:
            if shared:
                self.address = core.map_shared(self.nbytes)
            else:
                self.address = core.map_aligned(self.nbytes, MAP_NORESERVE if sparse else 0)
            if self.address and huge_pages is not None:
                core.advise_huge_pages(self.range(), huge_pages)
        elif posix_memalign(&start, alignment, self.nbytes) == 0:
            self.address = <u64>start
        if not self.address:
            raise MemoryError(f"the system refused {nbytes} bytes")

    def __dealloc__(self):
        if not self.address or exiting():
            return
        if self.mapped:
            core.unmap(self.range())
        else:
            free(<void*>self.address)

    cdef core.Range range(self) noexcept:
        cdef core.Range whole
        whole.start, whole.end = self.address, self.address + self.nbytes
        return whole


def container_limits(root=""):
    """(limit, bytes that count against it) for each cgroup limit on this process."""
    cdef core.ContainerLimits* found = new core.ContainerLimits(os.fsencode(root))
    try:
        return [(found.limits[i].limit, found.limits[i].used()) for i in range(found.count)]
    finally:
        del found


def trim_malloc():
    with nogil:
        core.trim_malloc()
