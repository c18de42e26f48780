# The hot calls of the interface, which is otherwise written in Python.


@cython.no_gc_clear
cdef class BufferBase(Allocation):
    def __dealloc__(self):
        stop_keeping(self.kept)

    def alloc(self, shape, dtype=None):
        """A tensor, of bytes by default, at the Buffer's start.

        Growth may drop the contents, unless the Buffer has `max_nbytes`.
        """
        cdef tuple dims = as_dims(shape)
        cdef u64 nbytes = bytes_in(dims, dtype)
        if nbytes > self.live().nbytes:
            self._grow_for_tensor(nbytes, dims, dtype)
            span_of(self.live().nbytes, 0, nbytes, "this Buffer")
        tensor = self.make_tensor(dtype, dims, 0, nbytes, True)
        keep_storage(self, self.held())
        self.size = nbytes
        return tensor


cdef object table = None, place_of = None, CPU = None
cdef dict device_places = {}  # by torch.device


def know_interface(utils, place_of_memory, cpu):
    global table, place_of, CPU
    table, place_of, CPU = utils, place_of_memory, cpu


@cython.embedsignature(True)
@cython.embedsignature.format("clinic")
def empty(place, shape, dtype=None, stream=None):
    """A tensor, of bytes by default, on a new block: `memory.empty("cpu", (8, 8), torch.float16)`.

    The block is for `stream`, and the tensor is safe on the current stream too.
    """
    cdef tuple dims = as_dims(shape)
    cdef u64 nbytes = bytes_in(dims, dtype)
    cdef Allocation block
    if stream is None:
        block = table.alloc(place, nbytes)
    else:
        block = table.alloc(place, nbytes, stream=stream)
    return block.make_tensor(dtype, dims, 0, nbytes, True)


@cython.always_allow_keywords(False)
@cython.embedsignature(True)
@cython.embedsignature.format("clinic")
def device_of(value):
    """`place_of`, but `cpu` for all host memory, and several times as quick. It is for dispatch."""
    if is_plain_tensor(value):
        if not is_cpu_tensor(value):
            found = device_places.get(device := value.device)
            return found or device_places.setdefault(device, CPU.of(device))
        if not cpu_tensors_may_be_on_devices():
            return CPU
    elif isinstance(value, Handle):
        source = (<Handle>value).held().source
        return (<Source>source).place if (<Source>source).stream_ordered else CPU
    place = place_of(value)
    return CPU if place.is_host else place
