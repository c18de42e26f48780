"""A journal's packed events: unpacking them, folding them, and what they leave."""

cimport cython
from libc.stdint cimport uint64_t as u64
from libc.string cimport memcpy
from libcpp.memory cimport unique_ptr
from libcpp.vector cimport vector

from memory._native.cpp cimport journal as core


cdef core.string_view view_of(bytes packed):
    return core.string_view(packed, len(packed))


def unpack(bytes packed not None, u64 most):
    """Up to `most` events, of 40 bytes each."""
    cdef unique_ptr[core.Unpacker] events
    cdef const core.Entry* entry
    cdef u64 count = 0
    most = min(most, <u64>len(packed) // 4)
    cdef bytearray entries = bytearray(most * sizeof(core.Entry))
    cdef char* start = entries
    events.reset(new core.Unpacker(view_of(packed)))
    while count < most:
        entry = events.get().next()
        if entry == NULL:
            break
        memcpy(start + count * sizeof(core.Entry), entry, sizeof(core.Entry))
        count += 1
    del entries[count * sizeof(core.Entry):]
    return entries


@cython.final
cdef class Fold:
    """src/record/folding.hpp says what it keeps."""

    cdef unique_ptr[core.Fold] c

    def __cinit__(self, u64 end, u64 most):
        self.c.reset(new core.Fold(end, most))

    def begin_pass(self):
        return self.c.get().begin_pass()

    def feed(self, bytes packed not None):
        """Gives the events that it has kept of these, packed, and their number."""
        cdef core.string_view view = view_of(packed)
        with nogil:
            self.c.get().feed(view)
        count = self.c.get().output.count()
        return self.c.get().output.take(), count

    @property
    def removed(self):
        return self.c.get().removed

    @property
    def peak(self):
        return self.c.get().peak


@cython.final
cdef class Remains:
    cdef core.Remains c

    def feed(self, bytes packed not None):
        cdef core.string_view view = view_of(packed)
        with nogil:
            self.c.feed(view)

    def pieces(self, u64 most):
        """Place, whether it starts a segment, address, size, bytes in use, stream, stack, tags."""
        cdef vector[core.Piece] found = self.c.pieces(most)
        cdef core.Entry* birth
        rows = []
        for i in range(found.size()):
            birth = &found[i].birth
            rows.append((
                birth.place, found[i].starts_segment, birth.address, found[i].size, birth.size,
                birth.stream, birth.stack, birth.tags,
            ))
        return rows
