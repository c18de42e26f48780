cimport cython

from memory._native.cpp cimport pool as core
from memory._native.handles cimport Allocation


@cython.final
@cython.no_gc
cdef class Ledger:
    cdef core.Ledger* c  # apart, since Python would not align it to a cache line


@cython.final
@cython.no_gc
cdef class Counter:
    cdef core.Gauge* gauge
    cdef Ledger ledger


cdef core.Block* block_of(Allocation handle) except? NULL
