"""Leases on memory that no pool counts: see services/wrapping.py."""

cimport cython
from libc.stdint cimport uint64_t as u64

from memory._native.checks cimport exiting
from memory._native.handles cimport Allocation, new_allocation
from memory._native.leases cimport Lease, Source
from memory._native.operands cimport Operand
from memory._native.plain_extents cimport fix_size
from memory._native.signals cimport call_back, hand_over


@cython.final
@cython.no_gc
cdef class Wrapped:
    """The owner of such a lease."""

    cdef readonly object handle
    cdef readonly u64 address  # of `handle`
    cdef Operand source
    cdef object on_free

    def __dealloc__(self):
        self.source = self.handle = None  # first, so that the callback can close a mapped file
        if self.on_free is not None and not exiting():
            call_back(self.on_free, ())


@cython.final
@cython.no_gc
cdef class Wrapper(Source):
    def __init__(self, place, backend, reuse):
        Source.__init__(self, place, backend)
        self.reuse = reuse

    def wrap(self, Operand source not None, handle, u64 handle_address, stream, on_free):
        cdef Allocation allocation = new_allocation(self, stream)
        cdef Lease lease = allocation.lease
        cdef Wrapped owner = Wrapped.__new__(Wrapped)
        if source.lease is None and source.tensor is not None and source.nbytes:
            source.hold_memory()
            if source.memory_hold is None:  # or a resize would free the bytes
                fix_size(source.tensor)
        owner.source, owner.handle, owner.address = source, handle, handle_address
        owner.on_free = on_free
        lease.owner, lease.block, lease.address = owner, <void*>owner, source.address
        lease.nbytes = allocation.size = source.nbytes
        return allocation

    def wrap_storage(self, flat, u64 made_up_address, stream):
        """For a device whose memory has no addresses."""
        cdef Allocation allocation = new_allocation(self, stream)
        allocation.lease.address, allocation.lease.torch_orders = made_up_address, True
        allocation.lease.nbytes = allocation.size = flat.nbytes
        allocation._keep_storage(flat)
        return allocation

    cdef void take_back(self, Lease lease) noexcept:
        if lease.streams is not None or lease.stream is not None or lease.exported:
            used = lease.stream, lease.streams or [], lease.exported
            hand_over(self.reuse.defer, lease.owner, used)
