"""Streams, events and copies on torch's devices, with no Python frames."""

cimport cython

from memory._native.handles cimport (
    NO_DEVICE, NO_STREAM, Operand, QueuedCopy, TensorApi, has_foreign_copies, shim,
    shim_if_loaded,
)

from memory._errors import BackendError, UnsupportedError

include "runtime.pxi"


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


include "copies.pxi"
include "virtual_memory.pxi"
