cimport cython
from libc.stdint cimport int64_t, uint64_t as u64
from libcpp.vector cimport vector

from memory._native.tensors cimport Device


# The CUDA runtime's calls, which HIP has under the same names.
cdef struct Calls:
    int (*GetDevice)(int*) noexcept nogil
    int (*GetLastError)() noexcept nogil
    int (*ThreadExchangeStreamCaptureMode)(int*) noexcept nogil
    int (*EventCreateWithFlags)(void**, unsigned) noexcept nogil
    int (*EventRecord)(void*, void*) noexcept nogil
    int (*EventQuery)(void*) noexcept nogil
    int (*EventSynchronize)(void*) noexcept nogil
    int (*StreamWaitEvent)(void*, void*, unsigned) noexcept nogil
    int (*StreamQuery)(void*) noexcept nogil
    int (*StreamSynchronize)(void*) noexcept nogil
    int (*StreamIsCapturing)(void*, int*) noexcept nogil
    int (*MemcpyAsync)(void*, const void*, size_t, int, void*) noexcept nogil
    int (*MemcpyPeerAsync)(void*, int, const void*, int, size_t, void*) noexcept nogil


@cython.final
cdef class Runtime:
    cdef Calls calls
    cdef object enter_device, leave_device, after_wait
    cdef vector[vector[void*]] spare_events  # by device
    cdef int check(self, int code, str call) except -1
    cdef int relaxed(self, int (*call)(void*) noexcept nogil, void* argument) noexcept nogil
    cdef bint is_done(self, int (*query)(void*) noexcept nogil, void* what, str call) except -1
    cdef int enter(self, int index) except -2
    cdef int leave(self, int previous) except -1


@cython.final
cdef class RawEvent:
    cdef Runtime runtime
    cdef void* handle
    cdef int index
    cdef readonly bint captured
    cdef int refuse_if_captured(self) except -1


@cython.final
cdef class RawStream:
    cdef Runtime runtime
    cdef void* handle
    cdef int index
    cpdef bint is_capturing(self) except -1
    cpdef RawEvent record(self)
    cpdef wait(self, RawEvent event)
    cpdef synchronize(self)
    cdef int copy(self, u64 dst, u64 src, u64 nbytes, int direction) except -1


@cython.final
cdef class CurrentStream:
    cdef Device device
    cdef object ask
    cdef dict known
    cdef int64_t last_id
    cdef object last
    cdef RawStream last_raw  # that of the stream which `get` gave last, if it has one
    cpdef object get(self)
    cdef bint may_be_capturing(self) except -1


@cython.final
cdef class Poller:
    cdef dict waiting
    cdef object poll
    cdef unsigned calls
    cdef int now_and_then(self) except -1
