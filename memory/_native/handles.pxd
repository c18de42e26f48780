cimport cython
from libc.stdint cimport uint64_t as u64

from memory._native.exports cimport Exports
from memory._native.leases cimport Lease, Source


cdef class Handle:
    cdef Lease lease  # until it has `exports`, which then holds the lease
    cdef Exports exports
    cdef u64 offset, size
    # The Extent whose storage a Buffer keeps for its next tensor, borrowed. It is here because only
    # classes of this size share the free list.
    cdef void* kept

    @cython.final
    cdef Lease held(self)

    @cython.final
    cdef Lease live(self)

    cdef Exports shared(self)
    cdef object make_tensor(self, dtype, tuple dims, u64 offset, u64 nbytes, bint is_workspace)


cdef class Allocation(Handle):
    cpdef _take_over(self, Allocation other)
    cpdef bint _is_only_holder(self) except -1


cdef Allocation new_allocation(Source source, stream)
cpdef Allocation handle_at(u64 address)
