cimport cython
from libc.stdint cimport uint32_t as u32, uint64_t as u64

from memory._native.cpp cimport pool as core
from memory._native.handles cimport Allocation
from memory._native.leases cimport Source
from memory._native.ledger cimport Ledger
from memory._native.pages cimport Pages


@cython.final
@cython.no_gc
cdef class Pool(Source):
    cdef core.Pool* c
    cdef readonly Ledger ledger
    cdef Pages pages
    cdef bint waits_for_own_stream, waits_after_export, keeps_stream, debug
    cdef u64 own_leases
    cdef bint draws_on_torch
    # The exported blocks that wait for streams, and the largest since there were none.
    cdef readonly u64 exports_waiting, largest_waiting
    cdef Allocation lease_out(self, Allocation allocation, core.Block* block, u64 nbytes)
    cpdef Allocation take(self, u64 nbytes, stream)
    cpdef tuple refuse(self, u64 nbytes, device_free, Allocation replaced=*, bint final=*)
    cdef object new_fence(self, u32 number, u64 then_purge)
    cdef Allocation take_from_torch(self, Allocation allocation, u64 nbytes, bint raises)


cdef int keep_for_good(Pool pool) except -1
cdef void begin_stack_use() noexcept
