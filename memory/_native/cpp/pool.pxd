# src/pool/, as Cython sees it.

from libc.stdint cimport int64_t, uint32_t as u32, uint64_t as u64
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.string cimport string
from libcpp.vector cimport vector

from memory._native.cpp.os cimport *


cdef extern from "pool/refusal.hpp":
    pass

cdef extern from "pool/host_reservation.hpp":
    pass

cdef extern from "pool/unwritten.hpp":
    pass

cdef extern from "pool/verify.hpp":
    pass

cdef extern from "pool/resize.hpp" namespace "dm" nogil:
    cppclass AtomicCount:
        pass

    cppclass PeakScope:
        u64 start
        AtomicCount peak

    cppclass Gauge:
        AtomicCount current, peak

    cppclass Tag:
        string name
        size_t id
        atomic[u64] limit

    cppclass TagSet:
        u32 id
        vector[Tag*] tags
        cbool is_parked

    cppclass Stack:
        string text
        void destroy()

    cppclass Charge:
        u64 nbytes
        const TagSet* tags
        Stack* stack

    cppclass Account:
        const Tag* tag
        u64 current, peak
        u64 limit(const Tag*)

    struct Totals:
        u64 allocated, allocated_peak, reserved, reserved_peak, cached, limit
        u64 allocations, frees, failures, segments

    enum class Memory:
        Device
        Private
        Shared
        Disk

    cppclass Ledger:
        Ledger(string& name, Memory) except +
        u32 id
        Gauge allocated, reserved
        AtomicCount tracked, spilled
        atomic[cbool] caps_torch
        void set_limit(u64)
        void set_budget(Tag*, cbool has_budget, u64 nbytes) except +
        u64 budget(Tag*)
        void open_scope(Gauge&, PeakScope*)
        u64 close_scope(Gauge&, PeakScope*)
        u64 room()
        u64 releasable()
        Totals read_totals()
        vector[Account] read_accounts() except +
        void reset_peaks()

    cppclass Gate:
        u64 headroom() except +
        cbool is_past_soft_limit()

    cppclass Process:
        atomic[cbool] tags_in_use
        atomic[int] stack_users
        atomic[cbool] is_interactive
        atomic[u32] tag_readers
        atomic[Gate*] gate

    cbool is_referenced(TagSet&)
    void close_accounts(Tag*)
    const char* verify(Ledger&)
    Process process
    const TagSet* thread_tags
    const TagSet NO_TAGS
    const TagSet* current_tags()

    long long read "dm::u64"(AtomicCount&)  # signed, since Python boxes those faster

    cppclass Block:
        void* owner

    cppclass Segment:
        u64 address, size
        void* owner

    cppclass PageSource:
        const u64 page_size
        cbool is_fenced
        atomic[cbool] keeps_pages

    enum class HugePages:
        Auto
        Always
        Never

    cppclass HostPages(PageSource):
        HostPages(HugePages) except +

    cppclass HostReservation:
        HostReservation(HugePages, u64 size, cbool readable_holes) except +
        Range range()
        const RangeSet& committed()
        cbool commit(Range) except +
        void decommit(Range) except +

    u64 unwritten_host_pages(vector[Range] runs) except +

    cppclass MadeUpPages(PageSource):
        MadeUpPages(u64 capacity, u64 page_size) except +
        u64 room()

    cppclass CallbackPages(PageSource):
        CallbackPages(
            void* context,
            u64 page_size,
            Segment (*reserve)(void*, u64, u64) noexcept,
            void (*release)(void*, void*, Block*) noexcept,
            cbool (*change)(void*, Range, cbool) noexcept,
        ) except +

    cppclass Pool:
        cbool abandoned, borrows, closed

    enum class Reach:
        Cache
        Source
        Gaps

    enum class Refused:
        OwnCall
        NotYet

    cppclass Refusal:
        string place, cause, tag, message
        u64 requested, allocated, limit

    cppclass Purger:
        void watch(Pool&, double idle_seconds, string& root) except +

    cppclass Debugger:
        vector[string] collect_faults(Ledger&) except +

    Purger purger
    Debugger debugger
    Refusal& last_refusal()

    Pool* open_pool(
        Ledger&, PageSource*, cbool caches, u64 label, u64 alignment, cbool debug
    ) except +
    void close_pool(Pool&)
    cbool discard_bins(Pool&)
    cbool destroy_pool(Pool*)

    u64 user_address(Block*)
    Block* allocate(Pool&, u64 nbytes, Reach)
    Block* allocate_from_other_pool(Pool&, Pool& other, u64 nbytes)
    Block* adopt(Pool&, u64 address, u64 size, u64 nbytes)
    Block* resize(Block*, u64 nbytes)
    cbool resize_adopted(Block*, u64 size, u64 nbytes, u64 rounding)
    Block* adopt_pages(Pool&, u64 address, u64 size, u64 nbytes, u64 rounding)
    cbool is_admitted(Pool&, u64 nbytes, Block* old)
    cbool is_refused_by(Ledger&, Tag*, u64 nbytes, Block* old)
    void refuse(Pool&, u64 nbytes, u64 device_free, Block* old, Refused) except +
    void make_pending(Block*)
    void make_live_again(Block*)
    void free_block(Block*)

    u64 release_cached(Pool&, u64 want, cbool safe_only)
    void finish_release(Block*)
    u64 surplus_before_growth(Pool&, u64 nbytes)
    u32 begin_fence(Pool&)
    void pass_fence(Pool&, u32)
