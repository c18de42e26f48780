"""The usual copies on CUDA: between the host and a device, or within one, outside graph capture."""

cimport cython

from memory._native.devices cimport CurrentStream, Poller, RawStream
from memory._native.leases cimport QueuedCopy, has_foreign_copies
from memory._native.operands cimport Operand
from memory._native.tensors cimport Device, shim

cdef enum:  # cudaMemcpyKind
    TO_DEVICE = 1
    TO_HOST = 2
    WITHIN_DEVICE = 3

cdef enum:
    WORTH_A_POLL = 65536  # bytes. Smaller ends pile up until the next regular one.
    FEWEST_SWEPT = 16


cdef int direction_of(Operand dst, Operand src) noexcept:
    """0 unless one call of the runtime can do it."""
    if not src.nbytes:
        return 0
    if src.on_host:
        return TO_DEVICE if dst.cuda_index >= 0 else 0
    if dst.on_host:
        return TO_HOST if src.cuda_index >= 0 else 0
    cdef bint apart = max(dst.address, src.address) - min(dst.address, src.address) >= src.nbytes
    return WITHIN_DEVICE if apart and dst.cuda_index == src.cuda_index >= 0 else 0


cdef inline bint must_wait(Operand end, bint writes, stream, current) except -1:
    """For another stream than these two: one of the block's, or one with a copy on these bytes."""
    if end.lease is None:
        return has_foreign_copies() and end.copies_ahead(writes, stream) is not None
    own, last = end.lease.stream, end.lease.last_stream
    if own is not None and own is not stream and own is not current:
        return True
    if last is not None and last is not stream and last is not current:
        return True
    return end.lease.queued is not None and end.copies_ahead(writes, stream) is not None


cdef bint is_unfinished(QueuedCopy copy) except -1:
    return copy.is_foreign and not copy.event.query()


@cython.final
cdef class DeviceCopies:
    """Does what `general.route` would, for the copies that it can, and leaves the rest to that."""

    cdef object general
    cdef Poller poller
    cdef dict current_streams  # by device index
    cdef CurrentStream last_current  # the one of them that was used last
    cdef object last_given, last_stream  # a caller's stream, and ours for it
    cdef RawStream last_raw
    cdef list remembered  # of QueuedCopy
    cdef Py_ssize_t sweep_at

    def __init__(self, general, Poller poller not None):
        self.general, self.poller, self.current_streams = general, poller, {}
        self.remembered, self.sweep_at = [], FEWEST_SWEPT

    def route(self, Operand dst not None, Operand src not None, stream):
        cdef int direction = direction_of(dst, src)
        if not direction or shim() == NULL:
            return self.general.route(dst, src, stream)
        cdef CurrentStream current = self.current_on(max(dst.cuda_index, src.cuda_index))
        ahead = current.get()
        cdef RawStream raw_ahead = current.last_raw, raw = None
        if raw_ahead is None or raw_ahead.is_capturing():
            return self.general.route(dst, src, stream)
        if stream is None:
            if must_wait(dst, True, ahead, ahead) or must_wait(src, False, ahead, ahead):
                return self.general.route(dst, src, stream)
            raw_ahead.copy(dst.address, src.address, src.nbytes, direction)
            raw_ahead.synchronize()
            dst.forget_finished_copies()
            src.forget_finished_copies()
            if self.poller.waiting:
                self.poller.poll()
            return None

        lead = self.own_stream(stream)
        if lead is not None:
            raw = self.last_raw if lead is self.last_stream else lead._raw
        if raw is None or raw.index != raw_ahead.index or raw.is_capturing():
            return self.general.route(dst, src, stream)
        if must_wait(dst, True, lead, ahead) or must_wait(src, False, lead, ahead):
            self.general.wait_for_blocks(lead, dst, src, True)
        self.poller.now_and_then()
        if raw is not raw_ahead:
            raw.wait(raw_ahead.record())
        raw.copy(dst.address, src.address, src.nbytes, direction)
        event = raw.record()
        dst.note_queued(lead, event, True)
        src.note_queued(lead, event, False)
        self.keep_alive(dst, lead, current.device, event)
        self.keep_alive(src, lead, current.device, event)
        return event

    cdef inline CurrentStream current_on(self, int index):
        if self.last_current is None or self.last_current.device.index != index:
            if index not in self.current_streams:
                self.current_streams[index] = self.general.cuda_current_stream(index)
            self.last_current = self.current_streams[index]
        return self.last_current

    cdef object own_stream(self, given):
        """Ours, if it is a stream of torch's that cannot be destroyed."""
        if given is self.last_given:
            return self.last_stream
        ours = given if hasattr(given, "_raw") else self.general.own_stream(given)
        if getattr(ours, "_raw", None) is None or ours._external:
            return None
        _before = self.last_given, self.last_stream  # no destructor may run between these three
        self.last_given, self.last_stream, self.last_raw = given, ours, ours._raw
        return ours

    cdef int keep_alive(self, Operand end, stream, Device device, event) except -1:
        """Only the cases in which there is nothing to keep."""
        if end.lease is not None:
            if end.lease.stream is stream:
                return 0
            end.lease.use_on(stream)
            if not end.lease.torch_orders:
                return 0
        if end.queued is not None and not end.on_host:
            self.remember(end.queued)
        if not (stream._torch_records and end.record_with_torch(device, stream._id)):
            if end.nbytes >= WORTH_A_POLL:
                self.poller.poll()
            self.general.keep_for_copy(stream, end, event)
        return 0

    cdef int remember(self, QueuedCopy copy) except -1:
        """Keeps the note of a copy whose memory torch looks after, with no Python frame."""
        if len(self.remembered) >= self.sweep_at:
            old, self.remembered = self.remembered, []
            self.remembered.extend([each for each in old if is_unfinished(each)])
            self.sweep_at = max(FEWEST_SWEPT, 2 * len(self.remembered))
        self.remembered.append(copy)
        return 0
