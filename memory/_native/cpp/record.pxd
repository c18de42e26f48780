# src/record/, as Cython sees it.

from libc.stdint cimport int64_t, uint32_t as u32, uint64_t as u64
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.string cimport string
from libcpp.vector cimport vector

from memory._native.cpp.pool cimport *

ctypedef const void* Opaque

cdef extern from "record/cells.hpp" namespace "dm":
    void name_cell(string file, string name, vector[string] lines) except +

cdef extern from "record/capture.hpp":
    pass

cdef extern from "record/recorder.hpp" namespace "dm" nogil:
    enum class Action:
        Alloc
        Free
        FreeRequested
        FreeCompleted
        SegmentAlloc
        SegmentFree
        SegmentMap
        SegmentUnmap
        Refusal
        Label
        Mapped
        Unmapped
        Step
        Cause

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
        const BlockCopy& block(u64)
        const Event& event(u64)
        u64 block_count, event_count, dropped

    void start_ring(Ring*)
    void stop_ring(Ring*)
    u64 dropped_events(Ring&)
    void hook_arrow(void** allocate, void** reallocate, void** free)
    void emit_finding(Action, Ledger&, u64 address, u64 nbytes, Stack* label)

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

    Census census
    void end_stack_use()
    Stack* intern_stack(string&) except +
