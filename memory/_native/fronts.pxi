# The hot methods of Buffer and DeviceContext, which are otherwise written in Python.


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


cdef class ContextBase:
    def empty(self, shape, dtype=None):
        """A tensor, of bytes by default, on a new block for this context's stream."""
        cdef tuple dims = as_dims(shape)
        cdef u64 nbytes = bytes_in(dims, dtype)
        cdef Allocation own
        stream = self._alloc_stream
        if stream is None:
            block = self._table.alloc(self.place, nbytes)
        else:
            block = self._table.alloc(self.place, nbytes, stream=stream)
        if type(block) is Allocation:
            own = <Allocation>block
            if own.size == nbytes:
                return own.make_tensor(dtype, dims, 0, nbytes, True)
        return block.tensor(dtype, dims)

    def current_stream(self):
        """This thread's current stream on this device."""
        return self._read_stream()
