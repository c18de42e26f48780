# A Buffer keeps the storage of its last tensor, since making and ending one for each call would add
# a third to `Buffer.alloc`. Whatever counts the users of a storage or of a lease ends that first.


cdef inline int keep_storage(Handle buffer, Lease lease) except -1:
    if buffer.kept != NULL or lease.only_extent == NULL or lease.plain:
        return 0
    cdef Extent extent = <Extent>lease.only_extent
    if extent.members is None and extent.keeper == NULL and extent.lock():
        buffer.kept, extent.keeper = <void*>extent, &buffer.kept
    return 0


cdef inline void stop_keeping(void* extent) noexcept:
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
