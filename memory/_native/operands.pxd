cimport cython
from libc.stdint cimport int64_t, uint64_t as u64

from memory._native.handles cimport Handle
from memory._native.leases cimport Lease, QueuedCopy
from memory._native.tensors cimport Device


@cython.final
cdef class Operand:
    cdef readonly u64 address, nbytes
    cdef readonly u64 offset  # from the start of `tensor`
    cdef readonly Lease lease  # None when the memory is not ours
    cdef readonly object tensor  # a tensor that holds the range, if there is one
    cdef readonly bint on_host
    cdef int cuda_index  # -1 unless it is known to be on a CUDA or ROCm device
    # For memory that is not ours: its queued copy, which must be kept until that is done.
    cdef readonly QueuedCopy queued
    cdef object memory_hold
    cdef Py_buffer buffer
    cdef int of_handle(self, Handle handle) except -1
    cdef int of_tensor(self, tensor, str name, bint written) except -1
    cdef int of_buffer(self, value, str name, bint written) except -1
    cdef int note_write(self) except -1
    cdef int narrow(self, offset, nbytes, str name, str offset_name) except -1
    cpdef list copies_ahead(self, bint writes, stream)
    cpdef note_queued(self, stream, event, bint writes)
    cdef int forget_finished_copies(self) except -1
    cdef int wait_on_host(self, bint writes) except -1
    cpdef bint hold_memory(self) except -1
    cdef bint record_with_torch(self, Device device, int64_t stream) except -1


cpdef Operand operand(value, str name, bint written=*)
cpdef Lease locate(value)
cpdef memory_at(u64 address, u64 nbytes)
