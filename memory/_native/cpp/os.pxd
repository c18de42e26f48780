# src/os/, as Cython sees it.

from libc.stdint cimport int64_t, uint32_t as u32, uint64_t as u64
from libcpp cimport bool as cbool
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "os/pressure.hpp" namespace "dm" nogil:
    const u64 UNLIMITED, GRANULE, SYSTEM_PAGE

    cppclass Range:
        u64 start "from", end "to"

    cppclass ContainerLimit:
        u64 limit
        u64 used()

    cppclass ContainerLimits:
        ContainerLimits(const char* root) except +
        ContainerLimit* limits
        int count

    string format_size(u64)
    u64 round_up(u64, u64)
    u64 map_aligned(u64 size, int flags)
    u64 map_shared(u64 size)
    void unmap(Range)
    void advise_huge_pages(Range, cbool wanted)
    void trim_malloc()

cdef extern from "os/range_set.hpp" namespace "dm" nogil:
    cppclass RangeSet:
        void add(Range) except +
        void remove(Range) except +
        vector[Range] within(Range) except +
        vector[Range] gaps(Range) except +
        u64 size_within(Range)
        u64 size()
