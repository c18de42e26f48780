# Recording events, and copying them out along with the blocks.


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

    def blocks(self, most=None):
        """With more than `most` blocks, small neighbours are joined to leave about that many."""
        cdef const core.BlockCopy* b
        cdef list blocks = []
        if most is not None:
            self.c.join_small_blocks(most)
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
