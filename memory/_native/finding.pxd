cimport cython
from libc.stdint cimport uint64_t as u64, uint32_t

from memory._native.extents cimport Extent
from memory._native.leases cimport Lease


cdef enum Depth:
    OBJECTS  # that Python has
    GRAPHS  # and what autograd has saved, which is slower


@cython.final
cdef class Found:
    cdef Extent extent
    cdef dict tensors  # by id
    cdef Py_ssize_t count  # of all that there are
    cdef bint storage_is_held
    cdef bint has_all_tensors(self) noexcept
    cdef bint is_complete(self) noexcept
    cdef int add(self, tensor) except -1


@cython.final
cdef class Piece:
    cdef u64 start, end, itemsize
    cdef Found source
    cdef object tensor
    cdef object dtype
    cdef tuple dims
    cdef bint is_fixed  # its tensor must keep its storage offset


@cython.final
cdef class Group:
    cdef u64 start, end
    cdef list pieces, sources
    cdef Extent extent
    cdef Found counted  # the source whose version counter it keeps, if any
    cdef object first_tensor  # which keeps a new storage until others are on it
    cdef bint fits(self, u64 origin) except -1
    cdef int choose_extent(self, Lease lease, set taken) except -1
    cdef uint32_t version(self, set busy) except? 0


cdef int search(list all_found, Depth depth) except -1
cdef tuple byte_range(tensor)
cdef Piece new_piece(u64 start, u64 end, dtype, tuple dims)
cdef list pieces_of(Found found)
cdef Found known_tensors(Extent extent)
cdef list groups_of(list pieces)
