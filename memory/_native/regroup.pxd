cimport cython
from libc.stdint cimport uint64_t as u64

from memory._native.leases cimport Lease


@cython.final
@cython.no_gc
cdef class Members:
    cdef u64 extent
    cdef dict known  # Members, by the tensor's id
    cdef bint mixed
    cdef object widest  # one that spans the extent, so that no other's end matters
    # Deaths since the last look, and how many to let pass because looks have been in vain.
    cdef Py_ssize_t deaths, patience
    cdef list tensors(self)
    cdef object add(self, tensor)
    cdef int note_export(self, tensor, bint spans, bint grew) except -1
    cdef bint is_worth_a_look(self, member) except -1
    cdef void clear(self) noexcept


cdef object regroup_lock
cdef int regrouping
cdef int leave_regrouping() except -1
cdef object export_by_regrouping(Lease lease, dtype, tuple dims, u64 start, u64 end)
cdef int trim_before_saving() except -1
cdef u64 end_of_tensors(Lease lease) except? 0
