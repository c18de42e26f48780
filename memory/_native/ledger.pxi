# A place's accounts: the ledger and its counters.

cdef int ledgers_made = 0
cdef set all_ledgers = set(), host_ledgers = set()  # their addresses


@cython.final
@cython.no_gc
cdef class Ledger:
    """The accounts of one place. Those of the host count in this process's job."""

    cdef core.Ledger* c  # apart, since Python would not align it to a cache line

    def __cinit__(self, str name, bint on_host=False, bint shared=False):
        global ledgers_made
        self.c = new core.Ledger()
        self.c.name = name.encode()
        self.c.id = ledgers_made = ledgers_made + 1
        all_ledgers.add(<u64>self.c)
        if on_host:
            self.c.memory = core.Memory.Shared if shared else core.Memory.Private
            host_ledgers.add(<u64>self.c)
            if core.job_table.load() != NULL:
                self.c.enter_job()

    def __dealloc__(self):
        if host_ledgers is not None:
            host_ledgers.discard(<u64>self.c)
        if all_ledgers is not None:
            all_ledgers.discard(<u64>self.c)
        del self.c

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
                budgets[tag_name(tag)] = tag.limit.load()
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
        core.tag_readers.fetch_add(1)
        try:
            accounts = self.c.read_accounts()
            return [
                (tag_name(accounts[i].tag), accounts[i].current, accounts[i].peak,
                 limit_or_none((<core.Tag*>accounts[i].tag).limit.load()))
                for i in range(accounts.size())
            ]
        finally:
            core.tag_readers.fetch_sub(1)

    def reset_peaks(self):
        self.c.reset_peaks()

    def set_limit(self, limit):
        self.c.set_limit(core.UNLIMITED if limit is None else limit)

    def faults(self):
        return [decode(text) for text in core.debugger.collect_faults(self.c[0])]


@cython.final
@cython.no_gc
cdef class Counter:
    """A live figure of one place."""

    cdef core.Gauge* gauge
    cdef Ledger ledger

    @property
    def current(self):
        return core.read(self.gauge.current)

    @property
    def peak(self):
        return core.read(self.gauge.peak)

    def open_scope(self):
        cdef PeakScope scope = PeakScope.__new__(PeakScope)
        scope.counter, scope.running = self, True
        self.gauge.open_scope(&scope.c)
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
            self.last = self.counter.gauge.close_scope(&self.c)

    @property
    def peak(self):
        return core.read(self.c.peak) - <long long>self.c.start

    @property
    def delta(self):
        return (self.counter.current if self.running else <object>self.last) - self.c.start


def last_refusal():
    """The fields of this thread's latest, or None."""
    cdef core.Refusal* last = &core.last_refusal
    if last.place.empty():
        return None
    return {
        "place": decode(last.place), "requested": last.requested, "allocated": last.allocated,
        "limit": limit_or_none(last.limit), "cause": decode(last.cause),
        "tag": decode(last.tag) or None,
    }


def correct_last_cause(str cause):
    core.last_refusal.cause = cause.encode()
