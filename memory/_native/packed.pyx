"""Reading the items of a SharedList.

A chunk is whole pickles, end to end. After them, at a multiple of 4, is where each but the last
ends, and then their number. All are 4 bytes, and little-endian. The last pickle ends by itself, so
an item of any size fits in a chunk of its own.
"""

from cpython.buffer cimport PyBUF_READ
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.number cimport PyIndex_Check, PyNumber_AsSsize_t
from libc.stdint cimport uint32_t as u32, uint64_t as u64
from libcpp.vector cimport vector

import pickle

from memory._errors import FormatError, InvalidTypeError

cdef object loads = pickle.loads

cdef struct Chunk:
    char* data
    const u32* ends
    u64 count


cdef class PackedItems:
    cdef readonly tuple _chunks
    cdef vector[Chunk] parts
    cdef vector[Py_ssize_t] firsts  # the index of each chunk's first item
    cdef Py_ssize_t length

    def _hold(self, tuple chunks):
        """Each is a host Buffer that nothing else will change."""
        cdef Chunk part
        cdef u64 nbytes
        self.parts.clear()
        self.firsts.clear()
        self.length = 0
        self._chunks = chunks
        for chunk in chunks:
            nbytes, part.data = chunk.nbytes, <char*><u64>chunk.ptr
            part.count = (<u32*>(part.data + nbytes))[-1] if nbytes and not nbytes % 4 else 0
            if not 0 < part.count < nbytes // 4:
                raise FormatError(f"a SharedList's chunk of {nbytes} bytes is damaged")
            part.ends = <u32*>(part.data + nbytes) - part.count
            self.parts.push_back(part)
            self.firsts.push_back(self.length)
            self.length += part.count

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        if not PyIndex_Check(key):
            if isinstance(key, slice):
                return [self.item(each) for each in range(*key.indices(self.length))]
            raise InvalidTypeError(f"an index is an integer or a slice, got {key!r}")
        cdef Py_ssize_t index = PyNumber_AsSsize_t(key, IndexError)
        if not -self.length <= index < self.length:
            raise IndexError(f"index {index} is outside a SharedList of {self.length} items")
        return self.item(index + self.length if index < 0 else index)

    cdef object item(self, Py_ssize_t index):
        cdef size_t low = 0, high = self.firsts.size(), middle
        while high - low > 1:
            middle = (low + high) // 2
            if self.firsts[middle] <= index:
                low = middle
            else:
                high = middle
        cdef Chunk* part = &self.parts[low]
        cdef u64 at = index - self.firsts[low], most = <char*>part.ends - part.data
        cdef u64 start = part.ends[at - 1] if at else 0
        cdef u64 end = part.ends[at] if at + 1 < part.count else most
        if not start < end <= most:
            raise FormatError(f"item {index} of this SharedList is damaged")
        if end - start <= 512:  # for which a copy is quicker than a view
            return loads(PyBytes_FromStringAndSize(part.data + start, end - start))
        return loads(PyMemoryView_FromMemory(part.data + start, end - start, PyBUF_READ))
