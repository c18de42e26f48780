"""A place's accounts: the ledger and its counters."""

cimport cython
from libc.stdint cimport uint64_t as u64
from libcpp.vector cimport vector

from memory._native.cpp cimport pool as core
from memory._native.checks cimport decode
from memory._native.handles cimport Allocation
from memory._native.tags cimport TagName, limit_or_none, tag_name


@cython.final
@cython.no_gc
cdef class Ledger:
    """The accounts of one place. Those in RAM count in this process's job."""

    def __cinit__(self, str name, bint on_host=False, bint shared=False, bint on_disk=False):
        cdef core.Memory memory = core.Memory.Device
        if on_disk:
            memory = core.Memory.Disk
        elif on_host:
            memory = core.Memory.Shared if shared else core.Memory.Private
        self.c = new core.Ledger(name.encode(), memory)

    def __dealloc__(self):
        del self.c

    def spilled(self):
        """The part of `reserved` that is on files."""
        return <u64>self.c.spilled

    def verify(self):
        """Walks all its blocks, and raises AssertionError if they do not add up."""
        cdef const char* fault = core.verify(self.c[0])
        if fault != NULL:
            raise AssertionError(fault.decode())

    def counter(self, bint reserved):
        cdef Counter counter = Counter.__new__(Counter)
        counter.ledger = self
        counter.gauge = &self.c.reserved if reserved else &self.c.allocated
        return counter

    def totals(self):
        cdef dict totals = self.c.read_totals()
        totals["limit"] = limit_or_none(totals["limit"])
        return totals

    def room(self):
        """What one more request could get under the limit and the budgets of the open tags."""
        return self.c.room()

    def obstacles(self, u64 nbytes, Allocation replaced):
        """Whether the limit refuses a request, and the open tags that do, with their limits."""
        cdef core.Block* old = block_of(replaced)
        cdef const core.TagSet* open = core.current_tags()
        cdef core.Tag* tag
        budgets = {}
        for i in range(open.tags.size() if open else 0):
            tag = open.tags[i]
            if core.is_refused_by(self.c[0], tag, nbytes, old):
                budgets[tag_name(tag)] = self.c.budget(tag)
        return core.is_refused_by(self.c[0], NULL, nbytes, old), budgets

    def releasable(self):
        return self.c.releasable()

    def has_served(self):
        """Whether a block has been made here, and not just a tensor of torch's been counted."""
        return self.c.read_totals().allocations > <u64>core.read(self.c.tracked)

    def note_torch_cap(self, bint capped):
        self.c.caps_torch.store(capped)

    def tags(self):
        """(name, current, peak, limit) for each tag that has been charged here."""
        cdef vector[core.Account] accounts
        cdef size_t i
        core.process.tag_readers.fetch_add(1)
        try:
            accounts = self.c.read_accounts()
            return [
                (tag_name(accounts[i].tag), accounts[i].current, accounts[i].peak,
                 limit_or_none(accounts[i].limit(accounts[i].tag)))
                for i in range(accounts.size())
            ]
        finally:
            core.process.tag_readers.fetch_sub(1)

    def reset_peaks(self):
        self.c.reset_peaks()

    def set_limit(self, limit):
        self.c.set_limit(core.UNLIMITED if limit is None else limit)

    def set_budget(self, TagName tag not None, limit):
        """A tag's on this place alone. With None the tag's own limit holds again."""
        self.c.set_budget(tag.c, limit is not None, limit or 0)

    def faults(self):
        return [decode(text) for text in core.debugger.collect_faults(self.c[0])]


@cython.final
@cython.no_gc
cdef class Counter:
    """A live figure of one place."""

    @property
    def current(self):
        return core.read(self.gauge.current)

    @property
    def peak(self):
        return core.read(self.gauge.peak)

    def open_scope(self):
        cdef PeakScope scope = PeakScope.__new__(PeakScope)
        scope.counter, scope.running = self, True
        self.ledger.c.open_scope(self.gauge[0], &scope.c)
        return scope

    def __repr__(self):
        now, peak = decode(core.format_size(self.current)), decode(core.format_size(self.peak))
        return f"<Counter: {now} now, {peak} at the peak>"


@cython.final
@cython.no_gc
cdef class PeakScope:
    """A counter's peak and change, from now until `stop`."""

    cdef core.PeakScope c
    cdef Counter counter
    cdef bint running
    cdef u64 last

    def __dealloc__(self):
        self.end()

    def stop(self):
        self.end()

    cdef void end(self) noexcept:
        if self.running:
            self.running = False
            self.last = self.counter.ledger.c.close_scope(self.counter.gauge[0], &self.c)

    @property
    def peak(self):
        return core.read(self.c.peak) - <long long>self.c.start

    @property
    def delta(self):
        return (self.counter.current if self.running else <object>self.last) - self.c.start


def last_refusal():
    """The fields of this thread's latest, or None."""
    cdef core.Refusal* last = &core.last_refusal()
    if last.place.empty():
        return None
    return {
        "place": decode(last.place), "requested": last.requested, "allocated": last.allocated,
        "limit": limit_or_none(last.limit), "cause": decode(last.cause),
        "tag": decode(last.tag) or None,
    }


@cython.final
cdef class KeptRefusal:
    """A `with` block, after which this thread's latest refusal is what it was before."""

    cdef core.Refusal kept

    def __enter__(self):
        self.kept = core.last_refusal()

    def __exit__(self, *exception):
        if exception[0] is None:
            (&core.last_refusal())[0] = self.kept


def correct_last_cause(str cause):
    core.last_refusal().cause = cause.encode()


def job_headroom():
    """What one more request on the host could get under the job's limit."""
    cdef core.Gate* gate = core.process.gate.load()
    cdef u64 room = core.UNLIMITED
    if gate != NULL:
        with nogil:
            room = gate.headroom()
    return room


def past_soft_limit():
    cdef core.Gate* gate = core.process.gate.load()
    return gate != NULL and gate.is_past_soft_limit()


cdef core.Block* block_of(Allocation handle) except? NULL:
    if handle is None:
        return NULL
    return <core.Block*>handle.held().block
