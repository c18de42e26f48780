"""CUDA's virtual memory. It is compiled, so that no interrupt can come between a call to the driver
and our note of it.
"""

from cython.operator cimport dereference
from libc.stdint cimport uint8_t, uint64_t as u64
from libcpp.set cimport set as ordered_set
from libcpp.vector cimport vector

from memory._errors import BackendError, UnsupportedError

cdef enum:
    INVALID_VALUE = 1
    NO_MEMORY = 2
    NOT_SUPPORTED = 801
    PINNED = 1  # CU_MEM_ALLOCATION_TYPE_PINNED
    ON_DEVICE = 1  # CU_MEM_LOCATION_TYPE_DEVICE
    READ_WRITE = 3
    RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
    TAKES_RDMA_FLAG = 110  # CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
    HAS_RDMA = 116  # CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED

cdef struct Properties:  # CUmemAllocationProp
    int type, handle_types, location_type, device
    void* windows_only
    uint8_t compression, for_rdma
    uint8_t unused[6]

cdef struct Access:  # CUmemAccessDesc
    int location_type, device, flags

ctypedef int (*DriverCall)(u64, u64, u64, u64, u64) noexcept nogil

CALLS = (
    "cuMemGetAllocationGranularity", "cuMemAddressReserve", "cuMemAddressFree", "cuMemCreate",
    "cuMemRelease", "cuMemMap", "cuMemUnmap", "cuMemSetAccess", "cuDeviceGetAttribute",
    "cuCtxGetCurrent", "cuCtxSetCurrent", "cuThreadExchangeStreamCaptureMode",
)


cdef class VirtualMemory:
    """One range. `functions` are the addresses of CALLS, and `peers` may reach its pages too.

    Only whole mappings can be unmapped, so each page is one.
    """

    cdef readonly int index
    cdef readonly u64 address, page_size
    cdef u64 size, context
    cdef Properties properties
    cdef vector[Access] access
    cdef ordered_set[u64] mapped  # offsets
    cdef dict functions

    def __init__(self, int index, dict functions not None, peers):
        self.index, self.functions = index, functions
        self.properties.type, self.properties.location_type = PINNED, ON_DEVICE
        self.properties.device = index
        for device in (index, *peers):
            self.access.push_back(Access(ON_DEVICE, device, READ_WRITE))

    @property
    def committed(self):
        return self.mapped.size() * self.page_size

    cdef int call(self, str name, u64 a, u64 b=0, u64 c=0, u64 d=0, u64 e=0) except -1:
        cdef DriverCall function = <DriverCall><u64>self.functions[name]
        cdef int code
        with nogil:
            code = function(a, b, c, d, e)
        if code == NOT_SUPPORTED:
            raise UnsupportedError(f"this driver has no virtual memory: it refuses {name}")
        if code:
            is_reserve = name == "cuMemAddressReserve"
            no_room = code == NO_MEMORY or (code == INVALID_VALUE and is_reserve)
            raise (MemoryError if no_room else BackendError)(f"{name} failed with error {code}")
        return 0

    cdef bint has(self, int attribute) except -1:
        cdef int value = 0
        self.call("cuDeviceGetAttribute", <u64>&value, attribute, self.index)
        return value != 0

    def reserve(self, u64 nbytes):
        """The device's context must be current. The other methods see to that themselves."""
        cdef u64 address = 0
        self.call("cuCtxGetCurrent", <u64>&self.context)
        self.properties.for_rdma = self.has(HAS_RDMA) and self.has(TAKES_RDMA_FLAG)
        self.call("cuMemGetAllocationGranularity", <u64>&self.page_size, <u64>&self.properties)
        self.size = ((nbytes or 1) + self.page_size - 1) // self.page_size * self.page_size
        self.call("cuMemAddressReserve", <u64>&address, self.size)
        self.address = address

    cdef int in_context(self, bint maps, u64 offset, u64 nbytes) except -1:
        """The relaxed mode keeps the calls from ruining a graph capture on another thread."""
        cdef u64 previous = 0
        cdef int mode = RELAXED
        self.call("cuCtxGetCurrent", <u64>&previous)
        if previous != self.context:
            self.call("cuCtxSetCurrent", self.context)
        try:
            self.call("cuThreadExchangeStreamCaptureMode", <u64>&mode)
            try:
                if maps:
                    self.map_pages(offset, offset + nbytes)
                else:
                    self.unmap_pages(offset, offset + nbytes)
            finally:
                self.call("cuThreadExchangeStreamCaptureMode", <u64>&mode)
        finally:
            if previous != self.context:
                self.call("cuCtxSetCurrent", previous)
        return 0

    cdef int map_pages(self, u64 start, u64 end) except -1:
        cdef u64 page = 0, at = start
        while at < end:
            if not self.mapped.count(at):
                self.call("cuMemCreate", <u64>&page, self.page_size, <u64>&self.properties)
                try:
                    self.call("cuMemMap", self.address + at, self.page_size, 0, page)
                    self.mapped.insert(at)
                finally:
                    self.call("cuMemRelease", page)  # it lasts for as long as it is mapped
            at += self.page_size
        return self.call(
            "cuMemSetAccess", self.address + start, end - start, <u64>self.access.data(),
            self.access.size(),
        )

    cdef int unmap_pages(self, u64 start, u64 end) except -1:
        cdef u64 at
        while self.mapped.lower_bound(start) != self.mapped.lower_bound(end):
            at = dereference(self.mapped.lower_bound(start))
            self.call("cuMemUnmap", self.address + at, self.page_size)
            self.mapped.erase(at)
        return 0

    def map(self, u64 offset, u64 nbytes):
        self.in_context(True, offset, nbytes)

    def unmap(self, u64 offset, u64 nbytes):
        self.in_context(False, offset, nbytes)

    def release(self):
        cdef u64 address = self.address
        self.in_context(False, 0, self.size)
        self.address = 0
        self.call("cuMemAddressFree", address, self.size)
