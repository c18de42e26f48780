# The C++ core, as Cython sees it.

from libc.stdint cimport int64_t, uint32_t as u32, uint64_t as u64
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.pair cimport pair
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "core/ledger.hpp" namespace "dm" nogil:
    const u64 UNLIMITED, GRANULE, SYSTEM_PAGE

    cppclass Range:
        u64 start "from", end "to"

    cppclass AtomicCount:
        pass

    cppclass PeakScope:
        u64 start
        AtomicCount peak

    cppclass Gauge:
        AtomicCount current, peak
        void open_scope(PeakScope*)
        u64 close_scope(PeakScope*)

    cppclass Tag:
        string name
        size_t id
        atomic[u64] limit

    cppclass TagSet:
        u32 id
        vector[Tag*] tags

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

    struct Totals:
        u64 allocated, allocated_peak, reserved, reserved_peak, cached, limit
        u64 allocations, frees, failures, segments

    enum class Memory:
        Private
        Shared

    cppclass Ledger:
        string name
        u32 id
        Memory memory
        Gauge allocated, reserved
        AtomicCount tracked
        atomic[cbool] caps_torch
        void set_limit(u64)
        void enter_job()
        u64 room()
        u64 releasable()
        Totals read_totals()
        vector[Account] read_accounts() except +
        void reset_peaks()
        void close_account(Tag*)

    cbool is_referenced(TagSet&)
    atomic[u32] tag_readers
    const TagSet* thread_tags
    const TagSet* current_tags()
    atomic[cbool] tags_in_use
    atomic[int] stack_users
    void end_stack_use()
    Stack* intern_stack(string&) except +

    long long read "dm::u64"(AtomicCount&)  # signed, since Python boxes those faster
    u64 round_up(u64, u64)
    u64 map_aligned(u64 size, int flags)
    u64 map_shared(u64 size)
    void unmap(Range)
    void advise_huge_pages(Range, cbool wanted)
    void trim_malloc()


cdef extern from "core/host_pages.hpp" namespace "dm" nogil:
    cppclass Block:
        void* owner

    cppclass Segment:
        u64 address, size
        void* owner

    cppclass PageSource:
        const u64 page_size
        cbool release(Segment&, Block* ticket)
        cbool commit(Range)
        cbool decommit(Range)

    enum class HugePages:
        Auto
        Always
        Never

    cppclass HostPages(PageSource):
        HostPages(HugePages) except +
        u64 map_closed(u64 size)
        cbool open(Range)
        void close(Range)

    cppclass MadeUpPages(PageSource):
        MadeUpPages(u64 capacity) except +
        u64 room()

    cppclass CallbackPages(PageSource):
        CallbackPages(
            void* context,
            Segment (*reserve)(void*, u64, u64) noexcept,
            void (*release)(void*, void*, Block*) noexcept,
        ) except +

    u64 made_up_address()


cdef extern from "core/numpy_handler.hpp" namespace "dm" nogil:
    cppclass Pool:
        cbool abandoned, borrows

    enum class Reach:
        Cache
        Source
        Gaps

    cppclass Refusal:
        string place, cause, tag, message
        u64 requested, allocated, limit

    cppclass Purger:
        void watch(Pool&, double idle_seconds, string& root) except +

    cppclass Debugger:
        vector[string] collect_faults(Ledger&) except +

    cppclass ContainerLimit:
        u64 limit
        u64 used()

    cppclass ContainerLimits:
        ContainerLimits(const char* root) except +
        ContainerLimit* limits
        int count

    struct NumpyHandler:
        pass

    Purger purger
    Debugger debugger
    atomic[Pool*] torch_pool, numpy_pool
    atomic[cbool] torch_huge_pages
    cbool (*numpy_huge_pages)() noexcept
    Refusal last_refusal
    string format_size(u64)
    void (*explain_to_numpy)() noexcept nogil
    const int torch_api  # only its address is used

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
    cbool extend_adopted(Block*, u64 size, u64 nbytes)
    cbool is_admitted(Pool&, u64 nbytes, Block* old)
    cbool is_refused_by(Ledger&, Tag*, u64 nbytes, Block* old)
    Refusal refuse(Pool&, u64 nbytes, u64 device_free, Block* old) except +
    void make_pending(Block*)
    void make_live_again(Block*)
    void free_block(Block*)

    u64 release_cached(Pool&, u64 want, cbool safe_only)
    void finish_release(Block*)
    u64 surplus_before_growth(Pool&, u64 nbytes)
    u32 begin_fence(Pool&)
    void pass_fence(Pool&, u32)

    Block* find_hooked(const void*)
    Pool* prepare_for_hooks(Pool*) except +
    NumpyHandler* wrap_numpy_handler(NumpyHandler*)


ctypedef void (*HandOnTags)(const void*) noexcept nogil
ctypedef int64_t (*ReadArrow)(void*) noexcept nogil
ctypedef const void* Opaque


cdef extern from "core/tracker.hpp" namespace "dm" nogil:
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


cdef extern from "core/fork.hpp" namespace "dm" nogil:
    enum class Action:
        Label
        Outside
        OutsideEnd
        Step

    cppclass Ring:
        Ring(u64) except +

    cppclass Event:
        Action action
        int ledger
        u64 address, stream, time_ns
        Charge charge

    cppclass BlockCopy:
        u64 address, size, guard, stream
        Charge charge
        int ledger
        cbool starts_segment, small, pending

    cppclass Capture:
        Capture(vector[Ledger*]&, Ring*, cbool stop) except +
        void join_small_blocks(u64 most)
        const BlockCopy& block(u64)
        const Event& event(u64)
        u64 block_count, event_count, dropped

    void start_ring(Ring*)
    void stop_ring(Ring*)
    u64 dropped_events(Ring&)
    void emit_finding(Action, Ledger&, u64 address, u64 nbytes, Stack* label)
    void guard_forks()

    cppclass Census:
        void (*take)(cbool asked) noexcept nogil
        cbool (*ask_from_main_thread)() noexcept nogil
        atomic[cbool] on, sees_steps, scheduled
        atomic[Opaque] running_module
        void ask(const void* module, cbool needed)
        void note_change()
        void stop()
        void name_module(const void*, string& path, cbool has_run) except +
        cbool forget_module(const void*)
        void add_bare_class(const char* name) except +

    cppclass Journal:
        int open(int descriptor, string& name) except +
        int descriptor()
        void end()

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

    Census census
    Journal journal
    Membership membership
    atomic[JobTable*] job_table


cdef extern from "core/sharing.hpp" namespace "dm" nogil:
    cppclass SharedPages(PageSource):
        SharedPages() except +
        Pool* pool
        atomic[double] idle_seconds
        atomic[int] failure

    cppclass Ticket:
        u64 token
        u32 record, generation, seat, epoch, slot, serial

    cppclass Hold:
        Hold() except +
        Range addresses
        Block* block
        cbool is_sole()
        cbool allocate(SharedPages&, u64 nbytes, Reach) except +
        int send(Ticket&, int& descriptor)
        int receive(Ticket&, int descriptor, Pool& counting, cbool may_be_sent) except +

    void collect_shared()
    void start_collector()
    cbool is_held(Ticket&)
    cbool has_unread_messages()
    int try_sharing() except +
