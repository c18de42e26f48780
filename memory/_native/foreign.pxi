# Queued copies on memory that is not ours, and so has no lease to note them or to hold it.

# By their first address. Borrowed references, guarded by the interpreter lock.
ctypedef pair[u64, u64] CopyKey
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


@cython.final
@cython.no_gc
cdef class MemoryHold:
    cdef void* hold

    def __dealloc__(self):
        if self.hold != NULL and not exiting():
            loaded_shim.end_hold(self.hold)


cpdef hold_memory(tensor):
    """Keeps a host tensor's memory, even if its storage is resized or shared. None with no shim."""
    cdef u64 storage = storage_of(tensor)
    if not storage or shim() == NULL:
        return None
    cdef MemoryHold held = MemoryHold.__new__(MemoryHold)
    held.hold = loaded_shim.hold_memory(<void*>storage)
    if held.hold == NULL:
        raise MemoryError(shim_failure())
    return held
