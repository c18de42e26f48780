# src/hooks/, as Cython sees it.

from libc.stdint cimport int64_t, uint32_t as u32, uint64_t as u64
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.string cimport string

from memory._native.cpp.pool cimport *

ctypedef void (*HandOnTags)(const void*) noexcept nogil

cdef extern from "hooks/numpy_handler.hpp":
    pass

cdef extern from "hooks/tracker.hpp" namespace "dm" nogil:
    struct NumpyHandler:
        pass

    atomic[Pool*] torch_pool, numpy_pool
    atomic[cbool] torch_huge_pages
    cbool (*numpy_huge_pages)() noexcept
    void (*explain_to_numpy)() noexcept nogil
    const int torch_api  # only its address is used
    Block* find_hooked(const void*)
    Pool* prepare_for_hooks(Pool*) except +
    NumpyHandler* wrap_numpy_handler(NumpyHandler*)

    cppclass Tracker:
        Tracker(Ledger&) except +
        Ledger ledger
        void start()
        void seed(u64 address, u64 nbytes, u64 stream) except +
        void finish_seeding()
        void stop()
        void note_free(u64 address)

    atomic[Tracker*]* trackers
    atomic[HandOnTags] hand_on_tags
    void share_tags(const TagSet*)
    void begin_own_allocation()
    void end_own_allocation()
    const int tracker_api  # only its address is used

cdef extern from "hooks/spill.hpp" namespace "dm" nogil:
    enum class Outlook:
        Lasting
        Uncertain
        Brief

    cppclass Spill:
        void set_folder(string& folder, string& own_code) except +
        string folder() except +
        cbool may_spill(u64 nbytes)
        cbool is_spilled(u64 address)
        cbool has_room(u64 nbytes, Outlook) except +
        cbool make_room(u64 nbytes, Outlook) except +
        void note_on_disk(u64 nbytes) except +
        string why_no_fork() except +

    Spill spill
