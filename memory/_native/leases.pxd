cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t as u64
from libcpp.pair cimport pair

from memory._native.tensors cimport Device


ctypedef pair[u64, u64] CopyKey


# Here too, or the collector would clear a Pool's ledger before its __dealloc__ has used it.
@cython.no_gc
cdef class Source:
    cdef readonly object place, backend
    cdef readonly bint host_visible
    cdef readonly bint has_shim_tensors  # on a device of torch's
    cdef bint stream_ordered, addressable
    cdef Device device  # of its tensors, if the shim can make them
    cdef void* allocator  # torch's for that device, once it has been needed
    cdef object reuse
    cdef public object before_free  # None, or what to call with a handle at its `free`
    cdef int64_t stream_id  # torch's number for the stream of its blocks, or NO_STREAM
    cdef bint has_exported, has_unrecordable
    cdef bint is_device_on_cpu(self) noexcept
    cdef void take_back(self, Lease lease) noexcept


@cython.final
cdef class Lease:
    cdef void* block
    cdef readonly u64 address, nbytes
    cdef readonly Source source
    cdef readonly object owner, stream
    cdef readonly list streams
    cdef public bint torch_orders  # torch's allocator keeps it from reuse under recorded streams
    # On the host, the stream that it was made for. On a device, the last that took it as a
    # workspace. They share a field, since each costs every allocation a few nanoseconds.
    cdef public object last_stream
    cdef int64_t last_stream_id  # torch's number for that, or for its own
    cdef readonly list queued  # of QueuedCopy
    # On a device with no addresses the block is a storage of torch's own, which holds the lease.
    cdef object weak_storage
    cdef void* exports  # the block's Exports, borrowed, while it has one
    # Its Extents, borrowed: the only one, or else a map of them.
    cdef void* only_extent
    cdef void* extents
    cdef void* retired_extents  # a set of those that get no more tensors
    cdef list callbacks
    cdef readonly bint exported, asleep
    cdef bint indexed, borrowed
    cdef bint plain  # its extents are PlainExtents
    cdef bint unrecordable  # it has had a storage whose streams torch's allocator ignores
    cdef public bint is_batch  # a DataLoader's worker made it
    cdef bint paged  # its owner is a PagedRange
    cdef public bint sparse  # and that may have holes
    cdef void note_export(self) except *
    cdef void check_awake(self) except *
    cpdef use_on(self, stream)


@cython.final
cdef class QueuedCopy:
    cdef readonly object stream, event
    cdef u64 start, end  # addresses
    cdef bint writes
    cdef bint is_foreign  # it is among `foreign_copies`


cdef bint cpu_tensors_may_be_on_devices() noexcept
cdef int start_paging(Lease lease) except -1
cdef bint is_paged(PyObject* lease) noexcept
cdef list paged_leases()
cdef Lease lease_at(u64 address, u64 nbytes)
cdef Lease lease_around(u64 address)
cdef int note_queued(
    Lease lease, u64 start, u64 nbytes, stream, event, bint writes
) except -1
cdef list copies_ahead(Lease lease, u64 start, u64 nbytes, bint writes, stream)
cdef list unfinished_among(Lease lease, list found)
cdef int wait_on_host(Lease lease, u64 start, u64 nbytes, bint writes) except -1
cdef int wait_for_copies(Lease lease, u64 start, u64 nbytes, bint writes) except -1
cdef int follow_copies(Lease lease, u64 start, u64 nbytes) except -1
cdef int take_on_current_stream(Lease lease) except -1
cdef bint has_foreign_copies() noexcept
cdef QueuedCopy note_foreign(u64 start, u64 nbytes, stream, event, bint writes)
