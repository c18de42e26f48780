"""Call paths that in Python would cost more than the work they lead to."""

cimport cython
from cpython.object cimport Py_TYPE, PyObject
from libcpp.vector cimport vector

cdef extern from "Python.h":
    ctypedef struct TypeObject "PyTypeObject":
        unsigned long tp_flags
        Py_ssize_t tp_vectorcall_offset
    const unsigned long Py_TPFLAGS_HAVE_VECTORCALL
    Py_ssize_t PyVectorcall_NARGS(size_t)
    object PyObject_Vectorcall(object, PyObject**, size_t, PyObject*)
    PyObject* find_item "PyDict_GetItemWithError"(object, object) except? NULL


cdef extern from *:
    """
    static thread_local std::vector<int> thread_indices;
    """
    vector[int] thread_indices


cdef extern from "structmember.h":
    """
    static PyObject** dm_find_slot(PyObject* holder, PyObject* member) {
      return (PyObject**)((char*)holder + ((PyMemberDescrObject*)member)->d_member->offset);
    }

    static inline bool dm_is_compiled(PyObject* function) {
      return PyCFunction_CheckExact(function) &&
             PyCFunction_GET_FLAGS(function) == (METH_FASTCALL | METH_KEYWORDS);
    }

    // A compiled function is called bare, which spares the interpreter's checks around it.
    static inline PyObject* dm_call(PyObject* function, PyObject** args, Py_ssize_t count,
                                    PyObject* names) {
      if (!dm_is_compiled(function)) return PyObject_Vectorcall(function, args, count, names);
      using Fast = PyObject* (*)(PyObject*, PyObject**, Py_ssize_t, PyObject*);
      auto fast = (Fast)(void (*)())PyCFunction_GET_FUNCTION(function);
      return fast(PyCFunction_GET_SELF(function), args, count, names);
    }
    """
    PyObject** find_slot "dm_find_slot"(holder, member)
    bint is_compiled "dm_is_compiled"(PyObject* function)
    object call_bare "dm_call"(function, PyObject** args, Py_ssize_t count, PyObject* names)


cdef void enable_vectorcall(instance, void** field, void* function) noexcept:
    """Cython offers no way to declare vectorcall, which passes arguments on without packing."""
    cdef TypeObject* cls = <TypeObject*>Py_TYPE(instance)
    field[0] = function
    cls.tp_vectorcall_offset = <char*>field - <char*><PyObject*>instance
    cls.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL


@cython.final
cdef class Shortcut:
    """Stands for `function`. A call with just `count` positional arguments skips its frame, and
    goes straight to the slot of `holder` that has the function's name. So does one with
    keywords, if the slot is compiled."""

    cdef void* vectorcall
    cdef object function, holder, name
    cdef PyObject** slot  # inside `holder`
    cdef Py_ssize_t count
    cdef dict __dict__

    def __cinit__(self, function, holder, count):
        self.function, self.holder, self.count = function, holder, count
        self.name = function.__name__
        self.slot = find_slot(holder, getattr(type(holder), self.name))
        enable_vectorcall(self, &self.vectorcall, <void*>call_shortcut)

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)

    def __get__(self, instance, owner):  # which makes it a routine to help() and inspect
        return self

    def __reduce__(self):
        return self.name

    def __repr__(self):
        return repr(self.function)


cdef object call_shortcut(Shortcut self, PyObject** args, size_t count, PyObject* names):
    if PyVectorcall_NARGS(count) == self.count and (names == NULL or is_compiled(self.slot[0])):
        slot = <object>self.slot[0]  # a reference of our own, since the call may replace it
        return call_bare(slot, args, self.count, names)
    return PyObject_Vectorcall(self.function, args, count, names)


cdef size_t indices_made = 0


@cython.final
cdef class ThreadIndex:
    """A number for each thread, 0 at first. It reads faster than a `threading.local`."""

    cdef size_t position

    def __cinit__(self):
        global indices_made
        self.position = indices_made
        indices_made += 1

    def get(self):
        return thread_indices[self.position] if self.position < thread_indices.size() else 0

    def set(self, int index):
        if self.position >= thread_indices.size():
            thread_indices.resize(self.position + 1)
        thread_indices[self.position] = index


@cython.final
cdef class CurrentPlace:
    """The slot `current_place`. It asks `find` all that it has not been told to remember."""

    cdef object choice, find
    cdef dict known  # by the thread's chosen back end: how to read its index, and the places

    def __init__(self, choice, find):
        self.choice, self.find, self.known = choice, find, {}

    def remember(self, read_index, place):
        self.known.setdefault(self.choice.backend, (read_index, {}))[1][place.index] = place

    def forget(self):
        self.known = {}

    def current_place(self, place=None):
        cdef PyObject* found = NULL
        if place is None:
            found = find_item(self.known, self.choice.backend)
        if found != NULL:
            read_index, places = <tuple>found
            try:
                return (<dict>places)[read_index()]
            except (KeyError, RuntimeError):  # the last from a driver in a forked child
                pass
        return self.find(place)
