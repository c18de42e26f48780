"""The CUDA or HIP runtime that torch has loaded, called directly.

torch's events cost microseconds to make, and it queries them in the thread's own capture mode,
which by default ruins a graph capture on any other thread.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t as u64

from memory._native.tensors cimport NO_DEVICE, NO_STREAM, TensorApi, shim_if_loaded

from memory._errors import BackendError, UnsupportedError

cdef enum:
    NOT_READY = 600
    RELAXED = 2  # cudaStreamCaptureModeRelaxed
    DISABLE_TIMING = 2

CALLS = (  # in the order of the struct
    "GetDevice", "GetLastError", "ThreadExchangeStreamCaptureMode", "EventCreateWithFlags",
    "EventRecord", "EventQuery", "EventSynchronize", "StreamWaitEvent", "StreamQuery",
    "StreamSynchronize", "StreamIsCapturing", "MemcpyAsync", "MemcpyPeerAsync",
)


@cython.final
cdef class Runtime:
    """`addresses` are those of CALLS. The device is switched through torch, which keeps track of
    it: `enter_device(index)` gives the previous one, and `leave_device(index)` goes back to that.
    """

    def __init__(self, dict addresses not None, enter_device, leave_device, after_wait):
        cdef int position
        for position, name in enumerate(CALLS):
            (<void**>&self.calls)[position] = <void*><u64>addresses[name]
        self.enter_device, self.leave_device = enter_device, leave_device
        self.after_wait = after_wait

    def clear_error(self):
        """The runtime keeps an error, and would blame the user's next kernel for it."""
        self.calls.GetLastError()

    def relax_capture_mode(self, undo):
        undo.add(self.exchange_capture_mode, self.exchange_capture_mode(RELAXED))

    def exchange_capture_mode(self, int mode):
        self.calls.ThreadExchangeStreamCaptureMode(&mode)
        return mode

    cdef int check(self, int code, str call) except -1:
        if code:
            self.calls.GetLastError()
            raise BackendError(f"{call} failed with error {code}")
        return 0

    cdef int relaxed(self, int (*call)(void*) noexcept nogil, void* argument) noexcept nogil:
        """With the device entered, since changing the mode makes a context on the current one."""
        cdef int mode = RELAXED
        self.calls.ThreadExchangeStreamCaptureMode(&mode)
        cdef int code = call(argument)
        self.calls.ThreadExchangeStreamCaptureMode(&mode)
        return code

    cdef bint is_done(self, int (*query)(void*) noexcept nogil, void* what, str call) except -1:
        cdef int code = self.relaxed(query, what)
        if code == NOT_READY:
            self.calls.GetLastError()
        else:
            self.check(code, call)
        return code == 0

    cdef int enter(self, int index) except -2:
        """Makes a device current. Gives the argument for `leave`."""
        cdef int current = -1
        self.check(self.calls.GetDevice(&current), "cudaGetDevice")
        return -1 if current == index else self.enter_device(index)

    cdef int leave(self, int previous) except -1:
        if previous >= 0:
            self.leave_device(previous)
        return 0


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class RawEvent:
    """A point in a stream's work."""

    def __dealloc__(self):
        if self.handle != NULL:  # a wait that is queued on it keeps the point that it had then
            self.runtime.spare_events[self.index].push_back(self.handle)

    cdef int refuse_if_captured(self) except -1:
        if self.captured:
            raise UnsupportedError(
                "this event was recorded during graph capture, so only a stream of that capture "
                "can wait for it"
            )
        return 0

    def query(self):
        """Whether the stream has passed it. Never blocks."""
        self.refuse_if_captured()
        cdef Runtime runtime = self.runtime
        cdef int previous = runtime.enter(self.index)
        try:
            return runtime.is_done(runtime.calls.EventQuery, self.handle, "cudaEventQuery")
        finally:
            runtime.leave(previous)

    def synchronize(self):
        """Block until the stream has passed it."""
        self.refuse_if_captured()
        cdef int code, previous = self.runtime.enter(self.index)
        with nogil:
            code = self.runtime.relaxed(self.runtime.calls.EventSynchronize, self.handle)
        self.runtime.leave(previous)
        self.runtime.check(code, "cudaEventSynchronize")
        self.runtime.after_wait()

    def wait(self, stream):
        """What the `wait_event` of a torch.cuda.Stream calls."""
        RawStream(self.runtime, stream.device_index, stream.cuda_stream).wait(self)


@cython.final
cdef class RawStream:
    """A stream by its handle. 0 is the default stream of whichever device is current."""

    def __init__(self, Runtime runtime not None, int index, u64 handle):
        self.runtime, self.index, self.handle = runtime, index, <void*>handle
        if runtime.spare_events.size() <= <size_t>index:
            runtime.spare_events.resize(index + 1)

    cpdef bint is_capturing(self) except -1:
        cdef int status = 0, code, previous
        if self.handle != NULL:  # the default stream cannot be captured
            previous = self.runtime.enter(self.index)
            code = self.runtime.calls.StreamIsCapturing(self.handle, &status)
            self.runtime.leave(previous)
            self.runtime.check(code, "cudaStreamIsCapturing")
        return status != 0

    cpdef RawEvent record(self):
        cdef Runtime runtime = self.runtime
        cdef RawEvent event = RawEvent.__new__(RawEvent)
        event.runtime, event.index, event.captured = runtime, self.index, self.is_capturing()
        cdef int code = 0, previous = runtime.enter(self.index)
        if runtime.spare_events[self.index].empty():
            code = runtime.calls.EventCreateWithFlags(&event.handle, DISABLE_TIMING)
        else:
            event.handle = runtime.spare_events[self.index].back()
            runtime.spare_events[self.index].pop_back()
        with nogil:  # any call that queues work blocks while the queue is full
            code = code or runtime.calls.EventRecord(event.handle, self.handle)
        runtime.leave(previous)
        runtime.check(code, "cudaEventRecord")
        return event

    cpdef wait(self, RawEvent event):
        cdef int code, previous = self.runtime.enter(self.index)
        with nogil:
            code = self.runtime.calls.StreamWaitEvent(self.handle, event.handle, 0)
        self.runtime.leave(previous)
        self.runtime.check(code, "cudaStreamWaitEvent")

    cpdef synchronize(self):
        cdef int code, previous = self.runtime.enter(self.index)
        with nogil:
            code = self.runtime.relaxed(self.runtime.calls.StreamSynchronize, self.handle)
        self.runtime.leave(previous)
        self.runtime.check(code, "cudaStreamSynchronize")

    def copy_between(self, u64 dst, int dst_index, u64 src, int src_index, u64 nbytes):
        cdef int code, previous = self.runtime.enter(self.index)
        with nogil:
            code = self.runtime.calls.MemcpyPeerAsync(
                <void*>dst, dst_index, <void*>src, src_index, nbytes, self.handle
            )
        self.runtime.leave(previous)
        self.runtime.check(code, "cudaMemcpyPeerAsync")

    cdef int copy(self, u64 dst, u64 src, u64 nbytes, int direction) except -1:
        cdef int code, previous = self.runtime.enter(self.index)
        with nogil:
            code = self.runtime.calls.MemcpyAsync(
                <void*>dst, <void*>src, nbytes, direction, self.handle
            )
        self.runtime.leave(previous)
        return self.runtime.check(code, "cudaMemcpyAsync")


def not_idle(list streams):
    """Those of these RawStreams of one device that have work, or are being captured.

    Asking about work would ruin a capture. So the two questions follow each other at once, to leave
    another thread no time to begin one.
    """
    cdef RawStream stream = streams[0]
    cdef Runtime runtime = stream.runtime
    cdef int previous = runtime.enter(stream.index), mode = RELAXED, status, code
    cdef list found = []
    runtime.calls.ThreadExchangeStreamCaptureMode(&mode)
    try:
        for stream in streams:
            status = 0
            if stream.handle != NULL:  # the default stream cannot be captured
                code = runtime.calls.StreamIsCapturing(stream.handle, &status)
                runtime.check(code, "cudaStreamIsCapturing")
            code = NOT_READY if status else runtime.calls.StreamQuery(stream.handle)
            if code == NOT_READY:
                runtime.calls.GetLastError()
                found.append(stream)
            else:
                runtime.check(code, "cudaStreamQuery")
    finally:
        runtime.calls.ThreadExchangeStreamCaptureMode(&mode)
        runtime.leave(previous)
    return found


@cython.final
cdef class CurrentStream:
    """A thread's current stream on one device. `ask()` finds it through torch's Python interface,
    and is called once for each stream, or every time if there is no shim."""

    def __init__(self, int c10_device_type, int index, ask):
        self.device.type, self.device.index = c10_device_type, index
        self.ask, self.known, self.last_id = ask, {}, NO_STREAM

    cpdef object get(self):
        cdef int64_t number = NO_STREAM
        cdef TensorApi* api = NULL
        if self.known and self.device.type != NO_DEVICE:  # the first answer starts the driver
            api = shim_if_loaded()
        if api != NULL:
            number = api.current_stream(self.device)
        if number != NO_STREAM and number == self.last_id:
            return self.last
        stream = self.known.get(number)
        if stream is None:
            stream = self.ask()
            self.known[stream.native.stream_id] = stream
        raw = stream._raw
        self.last_id, self.last, self.last_raw = number, stream, raw
        return stream

    cdef bint may_be_capturing(self) except -1:
        """Right after `get`."""
        return self.last_raw is None or self.last_raw.is_capturing()


@cython.final
cdef class Poller:
    """Lets go of what waits for streams, seldom enough to keep a fast path fast."""

    def __init__(self, dict waiting not None, poll):
        self.waiting, self.poll = waiting, poll

    cdef int now_and_then(self) except -1:
        if self.waiting:
            self.calls += 1
            if self.calls % 64 == 0:
                self.poll()
        return 0
