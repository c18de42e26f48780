"""The hot slots."""

cimport cython
from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t as u64

from memory._native.cpp cimport pool as core
from memory._native.checks cimport as_size
from memory._native.devices cimport CurrentStream, Poller
from memory._native.handles cimport Allocation
from memory._native.ledger cimport Counter
from memory._native.pool cimport Pool
from memory._native.tags cimport TagSet, open_set

from memory._errors import out_of_memory

cdef extern from "Python.h":
    PyObject* find_item "PyDict_GetItemWithError"(object, object)

cdef enum:
    MOST_SPELLINGS = 256  # they are the callers' own strings
    RECENT = 8

cdef struct Recent:
    void* first
    void* second
    PyObject* value
    bint by_device


@cython.final
cdef class ByDevice:
    """The values for a place with no index, which means the current device."""

    cdef object read_index
    cdef dict values

    cdef PyObject* current(self) except? NULL:
        try:
            index = self.read_index()
        except RuntimeError:  # as in a forked child. The slow path says what is wrong.
            return NULL
        return find_item(self.values, index)


@cython.final
cdef class StreamRoute:
    """The pools of a device, for one stream or, with None, for whichever is current.

    `find_pool(stream)` gives a Pool whose `take` needs no more ado, or None.
    """

    cdef CurrentStream current
    cdef object stream, find_pool, last_stream
    cdef Pool last_pool
    cdef dict pools
    cdef bint works_in_capture

    def __init__(self, CurrentStream current not None, stream, find_pool, bint works_in_capture):
        self.current, self.stream, self.find_pool = current, stream, find_pool
        self.pools, self.works_in_capture = {}, works_in_capture

    cdef Allocation take(self, u64 nbytes):
        current = self.current.get()
        own = current if self.stream is None else self.stream
        if not (own is current and self.works_in_capture) and self.current.may_be_capturing():
            return None
        cdef Pool pool = self.last_pool
        if own is not self.last_stream:
            if own not in self.pools:
                self.pools[own] = self.find_pool(own)
            pool = self.pools[own]
            self.last_stream, self.last_pool = own, pool
        return None if pool is None else pool.take(nbytes, own)


@cython.final
cdef class Routes:
    """Values by a pair of arguments, as callers spell them.

    A loop passes the same objects each time, and comparing those beats hashing them.
    """

    cdef dict known
    cdef Recent recent[RECENT]  # borrowed: the arguments from `held`, the value from `known`
    cdef list held
    cdef int count, next

    def __cinit__(self):
        self.known, self.held = {}, [None] * RECENT

    def add(self, first, second, value, read_index=None, index=None):
        """With `read_index` the value holds only while that gives `index`."""
        cdef ByDevice by_device
        if len(self.known) >= MOST_SPELLINGS:
            return
        if read_index is None:
            self.known.setdefault((first, second), value)
            return
        by_device = ByDevice.__new__(ByDevice)
        by_device.read_index, by_device.values = read_index, {}
        by_device = self.known.setdefault((first, second), by_device)
        by_device.values.setdefault(index, value)

    def clear(self):
        self.count = self.next = 0
        self.known, self.held = {}, [None] * RECENT

    cdef inline PyObject* find(self, first, second) except? NULL:
        cdef int i
        for i in range(self.count):
            if self.recent[i].first == <void*>first and self.recent[i].second == <void*>second:
                if self.recent[i].by_device:
                    return self.for_current_device(self.recent[i].value)
                return self.recent[i].value
        return self.look_up(first, second)

    cdef PyObject* for_current_device(self, PyObject* entry) except? NULL:
        cdef ByDevice by_device = <ByDevice>entry
        cdef dict known = self.known
        cdef PyObject* found = by_device.current()
        return found if known is self.known else <PyObject*>NULL  # it may have run Python

    cdef PyObject* look_up(self, first, second) except? NULL:
        """Null for an unhashable argument too, so that the slow path can say what is wrong."""
        key = (first, second)
        cdef PyObject* found = find_item(self.known, key)
        if found == NULL:
            PyErr_Clear()
            return NULL
        cdef int i = self.next
        cdef bint by_device = type(<object>found) is ByDevice
        self.next, self.count = (i + 1) % RECENT, max(self.count, i + 1)
        self.recent[i] = Recent(<void*>first, <void*>second, found, by_device)
        self.held[i] = key
        return self.for_current_device(found) if by_device else found


cdef inline Allocation take_from(route, u64 nbytes, bint reclaim):
    cdef Allocation allocation
    if type(route) is Pool:
        allocation = (<Pool>route).take(nbytes, None)
    else:
        allocation = (<StreamRoute>route).take(nbytes)
    if allocation is None and not reclaim:
        refuse_if_capped(route if type(route) is Pool else (<StreamRoute>route).last_pool, nbytes)
    return allocation


cdef int refuse_if_capped(Pool pool, u64 nbytes) except -1:
    """Only a limit or a budget is sure to refuse the slow path too."""
    if pool is not None and not core.is_admitted(pool.c[0], nbytes, NULL):
        cause, message = pool.refuse(nbytes, None)
        raise out_of_memory(message, cause)
    return 0


@cython.final
cdef class Router:
    """Answers `alloc` and the stat slots from the routes that Python has added, or else asks it."""

    cdef Routes pools  # a Pool or a StreamRoute, by place and stream
    cdef Routes counters  # by stat and place
    cdef object slow_alloc, slow_counter
    cdef Poller poller

    def __init__(
        self, Routes pools not None, slow_alloc, Routes counters not None, slow_counter,
        Poller poller not None,
    ):
        self.pools, self.counters, self.poller = pools, counters, poller
        self.slow_alloc, self.slow_counter = slow_alloc, slow_counter

    def alloc(self, place, nbytes, *, stream=None, tag=None, reclaim=True):
        cdef PyObject* route = self.pools.find(place, stream)
        cdef Allocation allocation = None
        if route != NULL and (reclaim is True or reclaim is False):
            allocation = self.take(<object>route, as_size(nbytes, "nbytes"), tag, reclaim is True)
        if allocation is None:
            return self.slow_alloc(place, nbytes, stream, tag, reclaim)
        return allocation

    cdef inline Allocation take(self, route, u64 nbytes, tag, bint reclaim):
        if type(route) is not Pool:
            self.poller.now_and_then()
        if tag is None:
            return take_from(route, nbytes, reclaim)
        cdef TagSet wanted = open_set().plus(tag)  # held, or it could be forgotten meanwhile
        cdef const core.TagSet** own = &core.thread_tags
        cdef const core.TagSet* before = own[0]
        own[0] = wanted.c
        try:
            return take_from(route, nbytes, reclaim)
        finally:
            own[0] = before

    def stat_current(self, stat, place):
        cdef PyObject* counter = self.counters.find(stat, place)
        if counter == NULL:
            return self.slow_counter(stat, place).current
        return core.read((<Counter>counter).gauge.current)

    def stat_peak(self, stat, place):
        cdef PyObject* counter = self.counters.find(stat, place)
        if counter == NULL:
            return self.slow_counter(stat, place).peak
        return core.read((<Counter>counter).gauge.peak)
