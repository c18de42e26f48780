"""CUDA's virtual memory. It is compiled, so that no interrupt can come between a call to the driver
and our note of it.
"""

from libc.stdint cimport uint64_t as u64
from libcpp.vector cimport vector

from memory._errors import BackendError, UnsupportedError

cdef enum:
    INVALID_VALUE = 1
    NO_MEMORY = 2
    NOT_SUPPORTED = 801
    PINNED = 1  # CU_MEM_ALLOCATION_TYPE_PINNED
    ON_DEVICE = 1  # CU_MEM_LOCATION_TYPE_DEVICE
    READ_WRITE = 3

cdef struct Properties:  # CUmemAllocationProp
    int type, handle_types, location_type, device
    void* windows_only
    u64 flags

cdef struct Access:  # CUmemAccessDesc
    int location_type, device, flags

ctypedef int (*DriverCall)(u64, u64, u64, u64, u64) noexcept nogil


cdef class VirtualMemory:
    """One range. `find(name)` gives a function's address. Each method needs a current context."""

    cdef readonly int index
    cdef readonly u64 address, committed
    cdef u64 size, granule
    cdef Properties properties
    cdef vector[u64] starts  # of its mappings, which can only be unmapped whole
    cdef dict functions

    def __init__(self, int index, find):
        names = (
            "GetAllocationGranularity", "AddressReserve", "AddressFree", "Create", "Release", "Map",
            "Unmap", "SetAccess",
        )
        self.functions = {name: find(f"cuMem{name}") for name in names}
        self.index, self.properties = index, Properties(PINNED, 0, ON_DEVICE, index, NULL, 0)

    cdef int call(self, str name, u64 a, u64 b=0, u64 c=0, u64 d=0, u64 e=0) except -1:
        cdef DriverCall function = <DriverCall><u64>self.functions[name]
        cdef int code
        with nogil:
            code = function(a, b, c, d, e)
        if code == NOT_SUPPORTED:
            raise UnsupportedError(
                f"max_nbytes needs virtual memory, and this driver refuses cuMem{name}"
            )
        if code:
            no_room = code == NO_MEMORY or (code == INVALID_VALUE and name == "AddressReserve")
            kind = MemoryError if no_room else BackendError
            raise kind(f"cuMem{name} failed with error {code}")
        return 0

    cpdef u64 whole_pages(self, u64 nbytes):
        return (nbytes + self.granule - 1) // self.granule * self.granule

    def reserve(self, u64 nbytes):
        cdef u64 address = 0
        self.call("GetAllocationGranularity", <u64>&self.granule, <u64>&self.properties)
        self.size = self.whole_pages(nbytes or 1)
        self.call("AddressReserve", <u64>&address, self.size)
        self.address = address

    def map_more(self, u64 size):
        cdef u64 pages = 0, start = self.address + self.committed
        cdef Access access = Access(ON_DEVICE, self.index, READ_WRITE)
        self.call("Create", <u64>&pages, size, <u64>&self.properties)
        try:
            self.call("Map", start, size, 0, pages)
        finally:
            self.call("Release", pages)  # they last for as long as they are mapped
        try:
            self.call("SetAccess", start, size, <u64>&access, 1)
        except BaseException:
            self.call("Unmap", start, size)
            raise
        self.starts.push_back(self.committed)
        self.committed += size

    def unmap_beyond(self, u64 keep):
        while not self.starts.empty() and self.starts.back() >= keep:
            start = self.starts.back()
            self.call("Unmap", self.address + start, self.committed - start)
            self.committed = start
            self.starts.pop_back()

    def release(self):
        cdef u64 address = self.address
        self.address = 0
        self.call("AddressFree", address, self.size)
