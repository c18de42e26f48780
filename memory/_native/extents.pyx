"""Extents: the ranges of a block that have tensors on them.

torch knows aliases by their storage and their version counter, and saves a storage whole. So
exports that overlap share one of each, which covers their bytes and no more. That is an extent.
A block's extents never overlap. regroup.pyx joins and splits them as exports come and go.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cython.operator cimport dereference, predecrement, preincrement
from libc.stdint cimport int64_t, uint64_t as u64, uint32_t
from libcpp.map cimport map as ordered_map
from libcpp.set cimport set as ordered_set

from memory._native.checks cimport exiting, is_running, itemsize_of
from memory._native.exports cimport Exports, TorchAllocation, bytes_on
from memory._native.handles cimport Handle
from memory._native.leases cimport Lease
from memory._native.plain_extents cimport PlainExtent, first_plain_storage, resizable_bytes
from memory._native.regroup cimport export_by_regrouping, regrouping, trim_before_saving
from memory._native.sleep cimport sleeping_extents
from memory._native.tensors cimport (
    Bytes, Layout, NO_DEVICE, fill_layout, impl_of, import_torch, increment_version, loaded_shim,
    taken_over,
)

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject*)
    int Py_AddPendingCall(int (*)(void*) except -1, void*) nogil

ctypedef ordered_map[u64, PyObject*] ExtentMap  # by `start`
ctypedef ordered_set[PyObject*] ExtentSet


@cython.no_gc
@cython.freelist(32)
cdef class Extent:
    """It lives while its storage lies on the block, and holds the lease for it.

    These methods work through the shim, and those of PlainExtent without. Most need `lock` first.
    """

    def __dealloc__(self):
        stop_keeping(<void*>self)
        if self.lease is not None:
            unlist(self)
            if self.lease.retired_extents != NULL:
                (<ExtentSet*>self.lease.retired_extents).erase(<PyObject*>self)
            if self.lease.asleep and sleeping_extents is not None:
                sleeping_extents.pop(<u64>self.aliases.storage, None)
        if self.members is not None:
            self.members.clear()
        if self.next != NULL:
            stop_watching(self)
        if type(self) is Extent and self.aliases.version != NULL:
            loaded_shim.forget(&self.aliases)

    cdef bint is_mixed(self) noexcept:
        """Whether its tensors begin at different bytes, so that it can fall apart."""
        return self.members is not None and self.members.mixed

    cdef object open(self, dtype, tuple dims, u64 offset):
        """Makes the storage, and gives its first tensor."""
        cdef Layout layout
        cdef Lease lease = self.lease
        cdef Bytes borrowed = bytes_on(lease.source, lease.address + self.origin, self)
        borrowed.nbytes = self.end - self.origin
        if self.origin == 0 and type(lease.owner) is TorchAllocation:
            borrowed.allocation = (<TorchAllocation>lease.owner).allocation
            start_watching(self)
        fill_layout(&layout, dtype, dims, offset - self.origin)
        Py_INCREF(self)
        return taken_over(loaded_shim.tensor_at(&borrowed, &layout, &self.aliases))

    cdef bint lock(self) except -1:
        """Keeps the storage until `unlock`. False if it has died, or has moved off the block."""
        return loaded_shim.lock(&self.aliases, <void*>(self.lease.address + self.origin))

    cdef int unlock(self) except -1:
        loaded_shim.unlock(&self.aliases)
        return 0

    cdef int let_go(self) except -1:
        """For a storage that has moved, and may not have said so."""
        stop_keeping(<void*>self)
        if self.next != NULL:
            stop_watching(self)
            loaded_shim.release_holder(&self.aliases)
        return 0

    cdef object tensor(self, dtype, tuple dims, u64 offset):
        cdef Layout layout
        fill_layout(&layout, dtype, dims, offset - self.origin)
        return taken_over(loaded_shim.tensor_in(&self.aliases, &layout))

    cdef int set_end(self, u64 end) except -1:
        self.end = end
        loaded_shim.set_nbytes(&self.aliases, end - self.origin)
        return 0

    cdef bint is_resizable(self) except -1:
        return loaded_shim.is_resizable(&self.aliases)

    cdef int fix_size(self) except -1:
        loaded_shim.fix_size(&self.aliases)
        return 0

    cdef Py_ssize_t count_tensors(self, bint* storage_is_held) except -1:
        """`storage_is_held` says whether the program has the storage object itself too."""
        cdef void* python_object = NULL
        cdef Py_ssize_t users = loaded_shim.storage_users(&self.aliases, &python_object)
        storage_is_held[0] = python_object != NULL and references(<PyObject*>python_object) > 1
        return users - 1 - (python_object != NULL)

    cdef bint has_tensor(self, void* tensor) except -1:
        return loaded_shim.has_tensor(&self.aliases, tensor)

    cdef object prepare_move(self, tensor, int64_t offset):
        """What `move` needs to put a tensor here. Other threads may run meanwhile."""
        return offset

    cdef int move(self, tensor, Extent old, prepared) except -1:
        loaded_shim.move_tensor(impl_of(tensor), &old.aliases, &self.aliases, prepared)
        return 0

    cdef bint set_storage_asleep(self, bytes message) except -1:
        """None wakes it. False if torch has no way to."""
        cdef const char* text = <const char*>NULL if message is None else <const char*>message
        return loaded_shim.set_asleep(&self.aliases, text, self.lease.source.allocator)

    cdef uint32_t version(self) except? 0:
        return loaded_shim.version(&self.aliases)

    cdef int set_version(self, uint32_t version) except -1:
        loaded_shim.set_version(&self.aliases, version)
        return 0

    cdef int bump_version(self) except -1:
        loaded_shim.bump_version(&self.aliases)
        return 0

    cdef int share_version(self, Extent other) except -1:
        """Before `open`."""
        loaded_shim.share_version(&self.aliases, &other.aliases)
        return 0


cdef Extent new_extent(Lease lease, u64 origin, u64 start, u64 end):
    cdef Extent extent
    if lease.plain:
        extent = PlainExtent.__new__(PlainExtent)
    else:
        extent = Extent.__new__(Extent)
    extent.lease, extent.origin, extent.start, extent.end = lease, origin, start, end
    if lease.source.host_visible or lease.unrecordable:
        return extent
    if lease.plain or origin or type(lease.owner) is not TorchAllocation:
        lease.unrecordable = True
        if lease.torch_orders or not lease.source.has_unrecordable:
            lease.source.backend._exports.note_unrecordable(lease)
            lease.source.has_unrecordable = True
    return extent


# A block's list of extents.


cdef bint has_extents(Lease lease) noexcept:
    if lease.only_extent != NULL:
        return True
    return lease.extents != NULL and not (<ExtentMap*>lease.extents).empty()


cdef int enlist(Extent extent) except -1:
    cdef Lease lease = extent.lease
    cdef ExtentMap* extents = <ExtentMap*>lease.extents
    if not has_extents(lease):
        lease.only_extent = <void*>extent
    else:
        if extents == NULL:
            lease.extents = extents = new ExtentMap()
        if lease.only_extent != NULL:
            dereference(extents)[(<Extent>lease.only_extent).start] = <PyObject*>lease.only_extent
            lease.only_extent = NULL
        dereference(extents)[extent.start] = <PyObject*>extent
    extent.listed = True
    return 0


cdef void unlist(Extent extent) noexcept:
    if extent.lease.only_extent == <void*>extent:
        extent.lease.only_extent = NULL
    elif extent.listed:
        (<ExtentMap*>extent.lease.extents).erase(extent.start)
    extent.listed = False


cdef int retire(Extent extent) except -1:
    """It gets no more tensors. Those that it still has must go to sleep with the block."""
    unlist(extent)
    if extent.members is not None:
        extent.members.clear()
    if extent.lease.retired_extents == NULL:
        extent.lease.retired_extents = new ExtentSet()
    (<ExtentSet*>extent.lease.retired_extents).insert(<PyObject*>extent)
    return 0


cdef void delete_extent_lists(Lease lease) noexcept:
    cdef ExtentMap* extents = <ExtentMap*>lease.extents
    cdef ExtentSet* retired = <ExtentSet*>lease.retired_extents
    del extents, retired


cdef list retired_extents(Lease lease):
    cdef list found = []  # first, since making it can start a collection
    if lease.retired_extents != NULL:
        for each in dereference(<ExtentSet*>lease.retired_extents):
            found.append(<object>each)
    return found


cdef list extents_in(Lease lease, u64 start, u64 end):
    """Those that overlap a range, in order."""
    cdef list found = []  # first, since making it can start a collection
    cdef ExtentMap* extents = <ExtentMap*>lease.extents
    cdef ExtentMap.iterator at
    if lease.only_extent != NULL:
        if (<Extent>lease.only_extent).start < end and start < (<Extent>lease.only_extent).end:
            found.append(<object>lease.only_extent)
    elif extents != NULL:
        at = extents.upper_bound(start)
        if at != extents.begin():
            predecrement(at)
        while at != extents.end() and dereference(at).first < end:
            if start < (<Extent>dereference(at).second).end:
                found.append(<object>dereference(at).second)
            preincrement(at)
    return found


cdef int note_overwritten(Lease lease, u64 start, u64 end) except -1:
    """Tells autograd that the tensors on a range of the block were written."""
    if has_extents(lease):
        for extent in extents_in(lease, start, end):
            (<Extent>extent).bump_version()
    elif lease.weak_storage is not None and lease.exports != NULL:
        increment_version(((<Exports>lease.exports).anchor,))
    return 0


# Making exports.


cdef object export(Lease lease, dtype, tuple dims, u64 offset, u64 nbytes):
    """A tensor of 1 byte or more. It goes through the shim if that has been loaded."""
    cdef Extent extent
    cdef list found
    if lease.only_extent != NULL and (<Extent>lease.only_extent).keeper != NULL:
        tensor = tensor_of_kept(<Extent>lease.only_extent, dtype, dims, offset, offset + nbytes)
        if tensor is not None:
            return tensor
    if not has_extents(lease):
        lease.plain = loaded_shim == NULL or lease.source.device.type == NO_DEVICE
    if not (lease.plain or regrouping):
        found = extents_in(lease, offset, offset + nbytes) if has_extents(lease) else None
        if not found:
            return open_extent(lease, dtype, dims, offset, offset + nbytes)
        if len(found) == 1:
            extent = found[0]
            tensor = join(extent, dtype, dims, offset, offset + nbytes)
            if tensor is not None:
                return tensor
    return export_by_regrouping(lease, dtype, dims, offset, offset + nbytes)


cdef object open_extent(Lease lease, dtype, tuple dims, u64 start, u64 end):
    cdef Extent extent = new_extent(lease, start, start, end)
    if has_extents(lease) and extents_in(lease, start, end):  # Python has run meanwhile
        return export(lease, dtype, dims, start, end - start)
    extent.dtype, extent.dims, extent.offset = dtype, dims, start
    enlist(extent)
    return extent.open(dtype, dims, start)


cdef object join(Extent extent, dtype, tuple dims, u64 start, u64 end):
    """A tensor of the one extent that it overlaps, or None if that needs a closer look."""
    cdef bint mixed = extent.is_mixed()
    if start < extent.start or (start != extent.start and not mixed):
        return None
    if (start - extent.origin) % itemsize_of(dtype) or not extent.lock():
        return None
    cdef bint grows = end > extent.end
    try:
        if end != extent.end and not extent.uneven:
            extent.uneven = True
            trim_before_saving()
        if grows:
            extent.set_end(end)
        extent.dtype, extent.dims, extent.offset = dtype, dims, start
        tensor = extent.tensor(dtype, dims, start)
        if mixed:
            extent.members.note_export(tensor, start == extent.start and end == extent.end, grows)
        elif grows and extent.members is not None:
            extent.members.widest = None
        return tensor
    finally:
        extent.unlock()


cdef object storage_at(Lease lease, u64 offset, u64 nbytes):
    """For tensors whose offsets count from its start, so it is no other extent's storage."""
    import_torch()
    stop_keeping(lease.only_extent)
    if loaded_shim == NULL:
        storage = first_plain_storage(lease, offset, offset + nbytes)
        if storage is not None:
            return storage
    for extent in extents_in(lease, offset, offset + nbytes):
        if (<Extent>extent).origin != offset:
            return resizable_bytes(lease, offset, nbytes).untyped_storage()
    return export(lease, None, (nbytes,), offset, nbytes).untyped_storage()


# A storage that torch records streams for cannot say when it moves off its block. Those are kept
# in a ring, and looked at when one asks for new memory and when the place's figures are read.

cdef enum:
    MOST_LOOKS = 4096  # at one move

cdef PyObject* watched = NULL
cdef Py_ssize_t watched_count = 0
cdef bint look_is_due = False


cdef void start_watching(Extent extent) noexcept:
    global watched, watched_count
    watched_count += 1
    if watched == NULL:
        watched = extent.previous = extent.next = <PyObject*>extent
        return
    extent.next, extent.previous = watched, (<Extent>watched).previous
    (<Extent>extent.previous).next = (<Extent>watched).previous = <PyObject*>extent


cdef void stop_watching(Extent extent) noexcept:
    global watched, watched_count
    watched_count -= 1
    if watched_count:
        (<Extent>extent.previous).next = extent.next
        (<Extent>extent.next).previous = extent.previous
    if watched == <PyObject*>extent:
        watched = extent.next if watched_count else <PyObject*>NULL
    extent.previous = extent.next = NULL


cdef int look_for_moves(Py_ssize_t most) except -1:
    """From the newest back, since the newest are the likeliest to have moved."""
    global watched
    cdef Extent extent
    for _ in range(min(most, watched_count)):
        if watched == NULL:
            break
        watched = (<Extent>watched).previous
        extent = <Extent>watched
        if extent.aliases.storage == NULL:  # it is being opened
            continue
        if extent.lock():
            extent.unlock()
        else:
            unlist(extent)
            extent.let_go()
    return 0


def release_moved():
    """Lets go of the blocks whose tensors have all moved off them."""
    look_for_moves(watched_count)


cdef int after_move(void* unused) except -1:
    global look_is_due
    look_is_due = False
    return look_for_moves(MOST_LOOKS)


cdef void before_move() noexcept nogil:
    global look_is_due
    if is_running():
        with gil:
            look_for_moves(MOST_LOOKS)
            if not look_is_due:
                look_is_due = Py_AddPendingCall(after_move, NULL) == 0


# A Buffer keeps the storage of its last tensor, since making and ending one for each call would add
# a third to `Buffer.alloc`. Whatever counts the users of a storage or of a lease ends that first.


cdef int keep_storage(Handle buffer, Lease lease) except -1:
    if buffer.kept != NULL or lease.only_extent == NULL or lease.plain:
        return 0
    cdef Extent extent = <Extent>lease.only_extent
    if extent.members is None and extent.keeper == NULL and extent.lock():
        buffer.kept, extent.keeper = <void*>extent, &buffer.kept
    return 0


cdef void stop_keeping(void* extent) noexcept:
    """Given an Extent, which this may end, or null."""
    if extent != NULL and (<Extent>extent).keeper != NULL:
        (<Extent>extent).keeper[0] = NULL
        (<Extent>extent).keeper = NULL
        if not exiting():
            loaded_shim.unlock(&(<Extent>extent).aliases)


cdef inline object tensor_of_kept(Extent extent, dtype, tuple dims, u64 start, u64 end):
    """None unless the storage is as good as a new one. It is then no longer kept."""
    cdef void* data = <void*>(extent.lease.address + start)
    if start != extent.origin or not loaded_shim.is_idle(&extent.aliases, data, <void*>extent):
        stop_keeping(<void*>extent)
        return None
    extent.start, extent.uneven = start, False
    extent.set_end(end)
    extent.dtype, extent.dims, extent.offset = dtype, dims, start
    return extent.tensor(dtype, dims, start)
