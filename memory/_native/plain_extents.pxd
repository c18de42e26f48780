cimport cython
from libc.stdint cimport uint64_t as u64

from memory._native.extents cimport Extent
from memory._native.leases cimport Lease


@cython.final
@cython.no_gc
cdef class PlainExtent(Extent):
    cdef object weak_storage
    cdef u64 address  # as torch has it
    cdef object anchor  # a tensor with the version counter, and no bytes
    cdef object storage  # while it is locked
    cdef int locks
    cdef object take_storage(self, flat)


cdef int fix_size(tensor) except -1
cdef object resizable_bytes(exporter, u64 offset, u64 nbytes)
cdef object device_bytes(Lease lease, u64 offset, u64 nbytes, holder)
cdef object first_plain_storage(Lease lease, u64 start, u64 end)
cdef list contiguous_strides(tuple dims)
