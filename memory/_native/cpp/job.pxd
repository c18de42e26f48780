# src/job/, as Cython sees it.

from libc.stdint cimport int64_t, uint32_t as u32, uint64_t as u64
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.pair cimport pair
from libcpp.string cimport string
from libcpp.vector cimport vector

from memory._native.cpp.pool cimport *

ctypedef int64_t (*ReadArrow)(void*) noexcept nogil

cdef extern from "job/job.hpp" namespace "dm" nogil:
    cppclass JobTable:
        pass

    cppclass ProcessFigures:
        u32 pid
        string name
        u64 allocated, pool, shared, mapped_files, other, arrow
        vector[pair[string, u64]] files
        u64 resident()

    cppclass JobFigures:
        u64 used, peak, limit, cached
        vector[ProcessFigures] processes

    cppclass Membership:
        atomic[cbool] keeps_fullest
        atomic[ReadArrow] read_arrow
        atomic[void*] arrow_pool
        int join(int descriptor, string& name) except +
        void leave()
        int descriptor()
        u64 set_limit(u64, cbool may_raise, cbool is_ceiling)
        void rename(string&) except +
        JobFigures sample(cbool fullest) except +

    Membership membership
    atomic[JobTable*] job_table
