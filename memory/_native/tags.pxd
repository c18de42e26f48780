cimport cython
from libc.stdint cimport uint64_t as u64

from memory._native.cpp cimport pool as core


@cython.final
@cython.no_gc
cdef class TagName:
    cdef core.Tag* c


@cython.final
@cython.no_gc
cdef class TagSet:
    cdef core.TagSet* c  # null for no names
    cdef tuple names
    cdef list held  # their TagNames
    cdef dict longer  # by the name that is added; None if it has that already. See `parked` too.
    cdef u64 last_used  # as `tag_sets_made` was then
    cdef TagSet plus(self, name)
    cdef TagSet add(self, str name)
    cdef TagSet parked(self)
    cdef Py_ssize_t forget_idle_sets(self) except -1
    cdef bint is_idle(self) noexcept


@cython.final
cdef class OpenTags:
    cdef const core.TagSet* c  # for interpreter.cpp
    cdef TagSet set
    cdef tuple scopes


cdef str tag_name(const core.Tag* tag)
cdef object limit_or_none(u64 limit)
cdef TagSet open_set()
