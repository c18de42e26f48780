# What a block has to do with streams before its bytes are used. The rules for its reuse are in
# allocators/reuse.py.


@cython.final
@cython.no_gc
cdef class QueuedCopy:
    """The copies that one stream has queued into a block, or out of it: a range that covers them
    all, and an event behind the last."""

    def __dealloc__(self):
        unlist_foreign(self)


cdef inline int note_queued(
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


cdef inline list copies_ahead(Lease lease, u64 start, u64 nbytes, bint writes, stream):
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


cdef inline int wait_on_host(Lease lease, u64 start, u64 nbytes, bint writes) except -1:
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


cdef inline int take_on_current_stream(Lease lease) except -1:
    """For a device's block that is handed out as a workspace: see backends/ordering.py."""
    cdef int64_t current = NO_STREAM
    if loaded_shim != NULL and lease.source.stream_id != NO_STREAM:
        current = loaded_shim.current_stream(lease.source.device)
        if current == lease.last_stream_id:
            return 0
    if lease.source.reuse.take_on_current_stream(lease):
        lease.last_stream_id = current
    return 0
