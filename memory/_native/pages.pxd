cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t as u64

from memory._native.cpp cimport pool as core


@cython.no_gc
cdef class Pages:
    cdef core.PageSource* c
    cdef bint grows_unasked  # its pool may grow with no word from Python


@cython.final
@cython.no_gc
cdef class BackendPages(Pages):
    cdef object supplier
    cdef PyObject* pool  # borrowed


cdef extern from *:
    """
    static inline int dm_raise_if_set() { return PyErr_Occurred() ? -1 : 0; }
    """
    int raise_if_set "dm_raise_if_set"() except -1


cdef inline core.Range between(u64 start, u64 end) noexcept nogil:
    cdef core.Range result
    result.start, result.end = start, end
    return result
