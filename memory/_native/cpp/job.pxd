# src/job/, as Cython sees it.

from libc.stdint cimport int64_t, uint32_t as u32, uint64_t as u64
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.memory cimport shared_ptr
from libcpp.string cimport string
from libcpp.vector cimport vector

from memory._native.cpp.pool cimport *

ctypedef int64_t (*ReadArrow)(void*) noexcept nogil
ctypedef void (*ReleaseArrow)(void*) noexcept nogil

cdef extern from "job/drain.hpp":
    pass

cdef extern from "job/member.hpp" namespace "dm" nogil:
    enum Level:
        LIMIT
        SOFT_LIMIT

    enum Depth:
        LOOK
        SAMPLE

    cppclass Text "dm::SharedText<1>":
        string read() except +
        void write(string&)

    cppclass ChannelHub:
        atomic[cbool] is_open
        u64 start_ns

    cppclass JobTable:
        u32 founder
        cbool is_supervised
        u64* ceilings
        Text settings, figures, spill_folder
        atomic[u32] helper
        ChannelHub hub
        u64 level(Level)
        u64 estimate()

    cppclass JobFile:
        JobTable& table()

    cppclass JobAddress:
        u32 pid, thread
        u64 started
        int descriptor

    cppclass JobLink:
        JobTable& table()
        void ask(Depth) except +
        u64 take_high()

    cppclass LinksInUse:
        vector[shared_ptr[JobLink]]& operator*()

    cppclass Membership:
        int found(string& name, JobAddress&) except +
        int join(JobAddress&, string& name) except +
        void leave() except +
        u64 set_level(Level, u64, cbool is_first) except +
        void rename(string&) except +
        void tell_obstacle(string&) except +
        void say_goodbye(string& closing) except +
        void follow_arrow(void* pool, ReadArrow, ReleaseArrow)
        u64 cached_in(JobLink&) except +

    cppclass Container:
        Container() except +
        u64 size

    cppclass Settings "dm::Watch::Settings":
        cbool is_supervised, with_channels
        u64 limit, soft_limit
        string for_members, spill_folder

    cppclass Watch:
        int start(Settings&) except +
        void stop(u32 killed)
        void set_command(u32 pid, int signal)
        u32 version()
        void wait_for_change(u32 version, double seconds)
        string history() except +
        vector[string] take_obstacles() except +
        vector[string] closings() except +
        shared_ptr[JobFile] file
        JobAddress address

    cppclass Load "dm::Drain::Load":
        u64 serial, count, lost
        u32 pid
        string name, events, notes
        cbool is_last

    cppclass Holding "dm::Drain::Holding":
        u32 pid
        string site
        u64 bytes

    cppclass Drain:
        Drain(shared_ptr[JobFile]) except +
        void wait(double seconds)
        void wake()
        vector[Load] take() except +
        vector[Holding] heaps() except +
        void close()

    Membership membership
