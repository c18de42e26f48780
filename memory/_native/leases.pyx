"""The lease: the one object whose death gives a block back."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.object cimport PyObject
from cython.operator cimport dereference, predecrement, preincrement
from libc.stdint cimport int64_t, uint64_t as u64
from libcpp.map cimport map as ordered_map
from libcpp.set cimport set as ordered_set

from memory._native.checks cimport exiting, itemsize_of
from memory._native.extents cimport delete_extent_lists, export, storage_at
from memory._native.signals cimport call_back
from memory._native.sleep cimport asleep_message, set_tensors_asleep
from memory._native.tensors cimport (
    C10_CPU, NO_DEVICE, NO_STREAM, import_torch, loaded_shim, torch_module,
)

from memory._errors import StateError


# Exported leases by address, to recognise our memory in a tensor or an array.
# Borrowed references, guarded by the interpreter lock, and never destroyed.
cdef ordered_map[u64, PyObject*]* exported = new ordered_map[u64, PyObject*]()
# How many of them are on a device, and yet export CPU tensors.
cdef Py_ssize_t device_leases_with_cpu_tensors = 0
# Likewise, the leases whose owner is a PagedRange.
cdef ordered_set[PyObject*]* paged = new ordered_set[PyObject*]()


cdef int start_paging(Lease lease) except -1:
    paged.insert(<PyObject*>lease)
    lease.paged = True
    return 0


cdef bint is_paged(PyObject* lease) noexcept:
    """It may have died."""
    return paged.count(lease)


cdef list paged_leases():
    cdef list found = []  # first, since making it can start a collection
    for lease in dereference(paged):
        found.append(<object>lease)
    return found


cdef bint cpu_tensors_may_be_on_devices() noexcept:
    return device_leases_with_cpu_tensors != 0


cdef Lease lease_at(u64 address, u64 nbytes):
    cdef Lease lease = lease_around(address)
    return lease if lease is not None and address + nbytes <= lease.address + lease.nbytes else None


cdef Lease lease_around(u64 address):
    cdef ordered_map[u64, PyObject*].iterator found = exported.upper_bound(address)
    if found == exported.begin():
        return None
    predecrement(found)
    cdef Lease lease = <Lease>dereference(found).second
    return lease if address < lease.address + lease.nbytes else None


@cython.no_gc
cdef class Source:
    """Where leases come from, and go back to."""

    def __init__(self, place, backend):
        self.place = place
        self.backend = backend
        self.host_visible = backend.host_visible
        self.stream_ordered = not place.is_host
        self.addressable = backend.addressable
        self.device.type = NO_DEVICE if backend._torch is None else backend._torch.c10_device_type
        self.has_shim_tensors = self.device.type != NO_DEVICE
        if self.host_visible:
            self.device.type = C10_CPU
        self.device.index = place.index or 0
        self.stream_id = NO_STREAM

    def growing_pool(self, Lease lease):
        """The Pool that may weigh a larger block in place of this one, or None."""

    cdef bint is_device_on_cpu(self) noexcept:
        return self.host_visible and self.stream_ordered

    cdef void take_back(self, Lease lease) noexcept:
        pass


@cython.no_gc
@cython.freelist(32)
cdef class Lease:
    """The claim on a block that handles, tensors and arrays all share.

    It must not lead to a tensor made from it: the collector cannot see through a storage.
    """

    def __dealloc__(self):
        global device_leases_with_cpu_tensors
        if self.paged:
            paged.erase(<PyObject*>self)
        if self.indexed:
            exported.erase(self.address)
        if self.exported:
            device_leases_with_cpu_tensors -= self.source.is_device_on_cpu()
        if self.extents != NULL or self.retired_extents != NULL:
            delete_extent_lists(self)
        if self.block != NULL and not exiting():
            self.source.take_back(self)
        if self.callbacks is not None and not exiting():
            for callback in self.callbacks:
                call_back(callback, ())

    cdef void note_export(self) except *:
        global device_leases_with_cpu_tensors
        if not self.exported:
            self.exported = True
            device_leases_with_cpu_tensors += self.source.is_device_on_cpu()
        if self.indexed or not self.nbytes or not self.source.addressable:
            return
        if lease_around(self.address) is None:  # a user's allocator may hand out part of our block
            dereference(exported)[self.address] = <PyObject*>self
            self.indexed = True

    cdef void check_awake(self) except *:
        if self.asleep:
            raise StateError(asleep_message(self))

    def set_asleep(self, bint asleep):
        """Our calls on its bytes, and torch's on its tensors, raise while it sleeps."""
        self.asleep = asleep
        set_tensors_asleep(self, asleep)

    @property
    def in_torch_storage(self):
        return self.weak_storage is not None

    def torch_tensor(self):
        """All the bytes of a block that `torch_orders`, as torch's allocator knows them."""
        if self.weak_storage is None:
            return self.owner.handle
        device = self.source.backend.torch_device(self.source.place.index or 0)
        with torch_module.inference_mode(False):
            flat = torch_module.empty(0, dtype=torch_module.uint8, device=device)
            return flat.set_(self.weak_storage())

    def keeper(self):
        """What else it takes to keep the memory: a storage of torch's own is not the lease's."""
        return None if self.weak_storage is None else self.weak_storage()

    def tensor(self, dtype, u64 offset, u64 nbytes):
        """A flat export of 1 byte or more on the host, for which no shim is built."""
        import_torch()
        return export(self, dtype, (nbytes // itemsize_of(dtype),), offset, nbytes)

    def storage(self, u64 offset, u64 nbytes):
        """Likewise, a storage that starts at `offset`."""
        return storage_at(self, offset, nbytes)

    def wait_for_streams(self):
        wait_on_host(self, self.address, self.nbytes, True)

    cpdef use_on(self, stream):
        if self.streams is None:
            self.streams = [stream]
        elif self.streams[-1] is not stream and stream not in self.streams:
            self.streams.append(stream)

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        PyBuffer_FillInfo(buffer, self, <void*>self.address, self.nbytes, 0, flags)


# What a block has to do with streams before its bytes are used. The rules for its reuse are in
# backends/reuse.py.


@cython.final
@cython.no_gc
cdef class QueuedCopy:
    """The copies that one stream has queued into a block, or out of it: a range that covers them
    all, and an event behind the last."""

    def __dealloc__(self):
        unlist_foreign(self)


cdef int note_queued(
    Lease lease, u64 start, u64 nbytes, stream, event, bint writes
) except -1:
    cdef QueuedCopy queued
    if lease.queued is None:
        lease.queued = []
    for queued in lease.queued:
        if queued.stream is stream and queued.writes == writes:
            queued.start, queued.end = min(queued.start, start), max(queued.end, start + nbytes)
            queued.event = event
            return 0
    queued = QueuedCopy.__new__(QueuedCopy)
    queued.stream, queued.event, queued.writes = stream, event, writes
    queued.start, queued.end = start, start + nbytes
    lease.queued.append(queued)
    return 0


cdef list copies_ahead(Lease lease, u64 start, u64 nbytes, bint writes, stream):
    """The unfinished ones on other streams that a read or a write must follow, or None. With no
    lease, those on memory that is not ours."""
    cdef QueuedCopy queued
    cdef list found = None
    for queued in foreign_copies_on(start, nbytes) if lease is None else lease.queued:
        if queued.stream is not stream and (writes or queued.writes):
            if queued.start < start + nbytes and start < queued.end:
                found = found or []
                found.append(queued)
    return None if found is None else unfinished_among(lease, found)


cdef list unfinished_among(Lease lease, list found):
    cdef QueuedCopy queued
    cdef list unfinished = []
    for queued in found:
        event = queued.event
        if queued.stream.backend.lost_in_fork:
            continue
        if not (queued.stream.can_wait() and event.query()):
            unfinished.append(queued)
        elif lease is None:
            unlist_foreign(queued)
        elif queued.event is event:
            lease.queued = [each for each in lease.queued or () if each is not queued] or None
    return unfinished or None


cpdef bint can_block_on(stream, event=None) except -1:
    """`can_wait`, for a caller that is about to wait for all its work, or for one event of it. A
    paused stream is given some time to be resumed."""
    if stream.can_wait():
        return True
    return hasattr(stream, "_resumes_soon") and stream._resumes_soon(event)


cdef int wait_on_host(Lease lease, u64 start, u64 nbytes, bint writes) except -1:
    """Before the CPU touches a host block: for the stream that it was made for, and our copies."""
    if lease.source.stream_ordered:
        return 0
    if lease.last_stream is not None and can_block_on(lease.last_stream):
        lease.last_stream.record_event().synchronize()
    if lease.queued is not None:
        wait_for_copies(lease, start, nbytes, writes)
    return 0


cdef int wait_for_copies(Lease lease, u64 start, u64 nbytes, bint writes) except -1:
    for queued in copies_ahead(lease, start, nbytes, writes, None) or ():
        if can_block_on(queued.stream, queued.event):
            queued.event.synchronize()
    return 0


cdef int follow_copies(Lease lease, u64 start, u64 nbytes) except -1:
    """Puts a device's current stream behind our copies on these bytes."""
    copies = copies_ahead(lease, start, nbytes, True, None)
    if copies is not None:
        lease.source.reuse.follow_copies(lease, copies)
    return 0


cdef int take_on_current_stream(Lease lease) except -1:
    """For a device's block that is handed out as a workspace: see backends/ordering.py."""
    cdef int64_t current = NO_STREAM
    if loaded_shim != NULL and lease.source.stream_id != NO_STREAM:
        current = loaded_shim.current_stream(lease.source.device)
        if current == lease.last_stream_id:
            return 0
    if lease.source.reuse.take_on_current_stream(lease):
        lease.last_stream_id = current
    return 0


# Queued copies on memory that is not ours, and so has no lease to note them or to hold it.

# By their first address. Borrowed references, guarded by the interpreter lock.
cdef ordered_set[CopyKey]* foreign_copies = new ordered_set[CopyKey]()
cdef u64 longest_foreign = 0  # since there were none


cdef bint has_foreign_copies() noexcept:
    return not foreign_copies.empty()


cdef list foreign_copies_on(u64 start, u64 nbytes):
    cdef list found = []  # first, since making it can start a collection
    cdef CopyKey first = CopyKey(start - min(start, longest_foreign), 0)
    cdef ordered_set[CopyKey].iterator at = foreign_copies.lower_bound(first)
    while at != foreign_copies.end() and dereference(at).first < start + nbytes:
        if start < (<QueuedCopy><PyObject*>dereference(at).second).end:
            found.append(<object><PyObject*>dereference(at).second)
        preincrement(at)
    return found


cdef QueuedCopy note_foreign(u64 start, u64 nbytes, stream, event, bint writes):
    """It counts for as long as the caller keeps it."""
    global longest_foreign
    cdef QueuedCopy queued
    for queued in foreign_copies_on(start, nbytes):
        if queued.stream is stream and queued.writes == writes:
            if start <= queued.start and queued.end <= start + nbytes:
                unlist_foreign(queued)
    queued = QueuedCopy.__new__(QueuedCopy)
    queued.stream, queued.event, queued.writes = stream, event, writes
    queued.start, queued.end = start, start + nbytes
    longest_foreign = nbytes if foreign_copies.empty() else max(longest_foreign, nbytes)
    foreign_copies.insert(CopyKey(start, <u64><PyObject*>queued))
    queued.is_foreign = True
    return queued


cdef void unlist_foreign(QueuedCopy queued) noexcept:
    if queued.is_foreign:
        queued.is_foreign = False
        foreign_copies.erase(CopyKey(queued.start, <u64><PyObject*>queued))
