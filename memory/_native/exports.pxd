cimport cython
from libc.stdint cimport uint64_t as u64

from memory._native.handles cimport Handle
from memory._native.leases cimport Lease, Source
from memory._native.tensors cimport Bytes


@cython.final
cdef class Exports:
    cdef Lease lease
    cdef object anchor
    cdef Py_ssize_t anchor_uses  # of its storage, with no export alive
    cdef list callbacks
    cdef void* first_view  # of its live ones, which are linked. They are borrowed.


@cython.final
cdef class TorchAllocation:
    cdef void* allocation
    cdef readonly u64 address
    cdef u64 nbytes
    cdef Source source


cdef object view_of_anchor(anchor, dtype, tuple dims, u64 offset)
cdef object empty_tensor(Lease lease, dtype, tuple dims)
cdef object bytes_for_dlpack(Handle handle)
cdef int prepare_export(Lease lease) except -1
cdef void* device_allocator(Source source) except? NULL
cdef Bytes bytes_on(Source source, u64 address, holder) noexcept
