"""Recording events, and copying them out along with the blocks."""

cimport cython
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint64_t as u64
from libcpp cimport bool as cbool
from libcpp.vector cimport vector

from memory._native.cpp cimport record as core, hooks
from memory._native.checks cimport decode, encode, exiting
from memory._native.handles cimport handle_at
from memory._native.ledger cimport Ledger
from memory._native.pool cimport begin_stack_use
from memory._native.tags cimport tag_name

import enum

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*)(void*) except -1, void*) nogil

cdef extern from "cpython/interpreter.hpp":
    void dm_know_torch_code(object module_call, object backward)

Action = enum.IntEnum("Action", {
    "ALLOC": <int>core.Action.Alloc,
    "FREE": <int>core.Action.Free,
    "FREE_REQUESTED": <int>core.Action.FreeRequested,
    "FREE_COMPLETED": <int>core.Action.FreeCompleted,
    "SEGMENT_ALLOC": <int>core.Action.SegmentAlloc,
    "SEGMENT_FREE": <int>core.Action.SegmentFree,
    "SEGMENT_MAP": <int>core.Action.SegmentMap,
    "SEGMENT_UNMAP": <int>core.Action.SegmentUnmap,
    "REFUSAL": <int>core.Action.Refusal,
    "LABEL": <int>core.Action.Label,
    "MAPPED": <int>core.Action.Mapped,
    "UNMAPPED": <int>core.Action.Unmapped,
    "STEP": <int>core.Action.Step,
    "CAUSE": <int>core.Action.Cause,
}, module=__name__)


@cython.final
@cython.no_gc
cdef class Ring:
    """Records the newest events, from now until a capture stops it."""

    cdef core.Ring* c
    cdef bint stacks

    def __init__(self, u64 capacity, bint stacks):
        self.c = new core.Ring(capacity)
        self.stacks = stacks
        if stacks:
            begin_stack_use()
        core.start_ring(self.c)

    cdef void end_stacks(self) noexcept:
        if self.stacks:
            core.end_stack_use()
        self.stacks = False

    def stop(self):
        core.stop_ring(self.c)
        self.end_stacks()

    def __dealloc__(self):
        self.end_stacks()
        if self.c != NULL:
            core.stop_ring(self.c)
            del self.c

    @property
    def dropped(self):
        return core.dropped_events(self.c[0])


@cython.final
@cython.no_gc
cdef class Capture:
    """The blocks of some places, and a ring's events, at one instant.

    Both lists name a place by its position in `ledgers`, and end each row with the arguments
    of `owner`.
    """

    cdef core.Capture* c
    cdef dict positions

    def __cinit__(self, list ledgers, Ring ring=None, bint stop=False):
        cdef vector[core.Ledger*] pointers
        cdef core.Ring* events = <core.Ring*>NULL if ring is None else ring.c
        cdef Ledger ledger
        self.positions = {}
        for ledger in ledgers:
            self.positions[ledger.c.id] = pointers.size()
            pointers.push_back(ledger.c)
        with nogil:
            self.c = new core.Capture(pointers, events, stop)
        if stop:
            ring.end_stacks()

    def __dealloc__(self):
        del self.c

    @property
    def dropped(self):
        return self.c.dropped

    def blocks(self):
        cdef const core.BlockCopy* b
        cdef list blocks = []
        for i in range(self.c.block_count):
            b = &self.c.block(i)
            blocks.append((
                self.positions[b.ledger], b.starts_segment, b.small, b.pending, b.address, b.size,
                b.charge.nbytes, b.guard, b.stream, (<u64>b.charge.tags, <u64>b.charge.stack),
            ))
        return blocks

    def events(self):
        cdef const core.Event* e
        cdef list events = []
        for i in range(self.c.event_count):
            e = &self.c.event(i)
            if e.ledger in self.positions:
                events.append((
                    self.positions[e.ledger], <int>e.action, e.address, e.charge.nbytes, e.stream,
                    e.time_ns // 1000, (<u64>e.charge.tags, <u64>e.charge.stack),
                ))
        return events

    def owner(self, u64 tags_address, u64 stack_address):
        """(tag names, module, role, frames), for a block in use or an event."""
        cdef core.TagSet* tag_set = <core.TagSet*>tags_address
        cdef list names = []
        for i in range(tag_set.tags.size() if tag_set else 0):
            names.append(tag_name(tag_set.tags[i]))
        text = decode((<core.Stack*>stack_address).text) if stack_address else "\0"
        module, role, *fields = text.split("\0")
        return names, module, role, [
            {"filename": file, "line": int(line), "name": function}
            for file, line, function in zip(fields[0::3], fields[1::3], fields[2::3])
        ]


# The Python side of src/record/census.hpp, and the labels that it puts on blocks.

cdef extern from *:
    """
    #define DM_CLASS_NAME(cls) ((PyTypeObject*)cls)->tp_name
    """
    const char* class_name "DM_CLASS_NAME"(object)

cdef object census_taker = None


cdef void take_census(cbool asked) noexcept with gil:
    cdef const void* module = core.census.running_module.exchange(NULL)
    census_taker(None if module == NULL else <object>module, asked)


cdef int ask_for_census(void* unused) except -1:
    if not exiting():
        with nogil:
            core.census.ask(NULL, False)
    core.census.scheduled.store(False)
    return 0


cdef cbool ask_from_main_thread() noexcept nogil:
    return Py_AddPendingCall(ask_for_census, NULL) == 0


def start_census(take, module_call, backward):
    """`take(running_module, program_waits)` runs on the census thread. The others are code."""
    global census_taker
    census_taker = take
    Py_INCREF(module_call)
    Py_INCREF(backward)
    dm_know_torch_code(module_call, backward)
    core.census.take, core.census.ask_from_main_thread = take_census, ask_from_main_thread
    core.census.on.store(True)


def stop_census():
    with nogil:
        core.census.stop()


def take_census_now():
    with nogil:
        core.census.ask(NULL, True)


def name_cell(str file, str name, list lines):
    """Stacks then have `name` in place of that file, and a line's text after its function."""
    core.name_cell(encode(file), encode(name), [encode(line) for line in lines])


def note_module_change():
    core.census.note_change()


def name_module(module, str path, bint has_run):
    core.census.name_module(<void*>module, encode(path), has_run)


def add_bare_class(type cls):
    core.census.add_bare_class(class_name(cls))


@cython.final
cdef class ForgetModule:
    """A weak reference's callback that runs no Python, and so swallows no signal."""

    cdef void* module

    def __cinit__(self, module):
        self.module = <void*>module

    def __call__(self, reference):
        if core.census.forget_module(self.module) and not exiting():
            core.census.note_change()


def is_in_block(u64 address):
    """Whether a host storage starts in a block of ours."""
    return hooks.find_hooked(<void*>address) != NULL or handle_at(address) is not None


@cython.final
@cython.no_gc
cdef class Label:
    """A role and a module, to put into the events of all recordings."""

    cdef Ledger ledger
    cdef core.Stack* stack

    def __cinit__(self, Ledger ledger not None, str role, str module):
        self.ledger = ledger
        self.stack = core.intern_stack(encode(f"{module.replace(chr(0), '?')}\0{role}\0"))

    def __dealloc__(self):
        if self.stack != NULL:
            self.stack.destroy()

    def put_on_block(self, u64 address):
        core.emit_finding(core.Action.Label, self.ledger.c[0], address, 0, self.stack)

    def put_outside(self, u64 address, u64 nbytes, bint present):
        cdef core.Action action = core.Action.Mapped if present else core.Action.Unmapped
        core.emit_finding(action, self.ledger.c[0], address, nbytes, self.stack)


def note_step(Ledger ledger not None):
    core.census.sees_steps.store(True)
    core.emit_finding(core.Action.Step, ledger.c[0], 0, 0, NULL)


def sample_arrow(u64 allocate, u64 reallocate, u64 free):
    """The addresses of three slots in its pool's table. It does nothing unless `run` records."""
    core.hook_arrow(<void**>allocate, <void**>reallocate, <void**>free)
