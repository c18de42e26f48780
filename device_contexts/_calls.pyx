"""Call paths that in Python would cost more than the work they lead to."""

from cpython.object cimport Py_TYPE, PyObject

import memory

cdef extern from "Python.h":
    ctypedef struct TypeObject "PyTypeObject":
        unsigned long tp_flags
        Py_ssize_t tp_vectorcall_offset
    const unsigned long Py_TPFLAGS_HAVE_VECTORCALL
    Py_ssize_t PyVectorcall_NARGS(size_t)
    object PyObject_Vectorcall(object, PyObject**, size_t, PyObject*)

cdef object empty = memory.empty, device_of = memory.device_of, Place = memory.Place


cdef class ContextBase:
    cdef object where, block_stream, read_stream

    def __init__(self, place, block_stream, read_stream):
        self.where, self.block_stream, self.read_stream = place, block_stream, read_stream

    def empty(self, shape, dtype=None):
        """A tensor, of bytes by default, on a new block for this context's stream."""
        return empty(self.where, shape, dtype, self.block_stream)

    def current_stream(self):
        """This thread's current stream on this device."""
        return self.read_stream()


cdef class Dispatcher:
    """Calls the function that is known for its first argument, or else the one from `_choose`."""

    cdef void* vectorcall
    cdef readonly dict _known  # by a place, as it is spelled
    cdef readonly set _memory_types  # the classes of tensors and handles that it has seen
    cdef object last_type, last_key, last_function

    def __cinit__(self):
        cdef TypeObject* cls = <TypeObject*>Py_TYPE(self)
        self._known, self._memory_types = {}, set()
        if type(self).__call__ is Dispatcher.__call__:  # Cython has no way to declare vectorcall
            self.vectorcall = <void*>forward
            cls.tp_vectorcall_offset = <char*>&self.vectorcall - <char*><PyObject*>self
            cls.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL

    def __call__(self, *args, **kwargs):
        return self._choose(*args[:1])(*args, **kwargs)

    def _forget(self):
        self._known.clear()
        self.last_key = self.last_function = None

    cdef object function_for(self, first):
        key = first
        if type(first) is self.last_type:
            try:
                key = device_of(first)
            except memory.PlaceError:
                return self._choose(first)
        elif type(first) is not Place and type(first) is not str:
            if type(first) in self._memory_types:
                self.last_type = type(first)
                return self.function_for(first)
            if type(first).__hash__ is None:
                return self._choose(first)
        if key is not self.last_key or key is None:
            function = self._known.get(key)
            if function is None:
                return self._choose(first)
            self.last_key, self.last_function = key, function
        return self.last_function


cdef object forward(Dispatcher self, PyObject** args, size_t count, PyObject* names):
    function = self.function_for(<object>args[0]) if PyVectorcall_NARGS(count) else self._choose()
    return PyObject_Vectorcall(function, args, count, names)
