"""Switching the hooks of src/hooks/: torch's, NumPy's, and the tracker of device tensors."""

cimport cython
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_SetPointer
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint64_t as u64
from libcpp cimport bool as cbool

from memory._native.cpp cimport hooks as core
from memory._native.checks cimport decode
from memory._native.ledger cimport Ledger
from memory._native.pool cimport Pool, keep_for_good
from memory._native.tags cimport open_set

from memory._errors import explain_array_error

ctypedef PyObject* (*CFunction)(PyObject*, PyObject*) noexcept nogil

cdef extern from "Python.h" nogil:
    bint holds_interpreter_lock "PyGILState_Check"()
    CFunction c_function "PyCFunction_GetFunction"(PyObject*)
    void drop_reference "Py_XDECREF"(PyObject*)
    ctypedef struct PyFrameObject
    ctypedef struct PyThreadState:
        void* c_profilefunc
    PyThreadState* PyThreadState_Get()
    ctypedef void* Py_tracefunc
    void PyEval_SetProfile(Py_tracefunc, PyObject*)
    enum: PyTrace_CALL, PyTrace_C_CALL, PyTrace_RETURN
    PyObject* TRUE "Py_True"

# The position of PyDataMem_DefaultHandler in NumPy's C API table, which only ever grows.
cdef int DEFAULT_HANDLER = 306
cdef core.Pool* for_hook(Pool pool) except? NULL:
    if pool is None:
        return NULL
    keep_for_good(pool)
    return core.prepare_for_hooks(pool.c)


def hook_torch(Pool pool, bint huge_pages=False):
    core.torch_huge_pages.store(huge_pages)
    core.torch_pool.store(for_hook(pool))


def hook_numpy(Pool pool):
    core.numpy_pool.store(for_hook(pool))


def torch_api_address():
    return <u64>&core.torch_api


cdef object read_numpy_switch = None
cdef bint numpy_switch = False
cdef int calls_to_watch = 0


cdef cbool numpy_huge_pages() noexcept nogil:
    """The switch can change at any time, but can be read only under the interpreter lock."""
    global numpy_switch
    cdef PyObject* answer
    if holds_interpreter_lock():
        # Its C function, called bare: no Python runs, and an error that is set stays so.
        answer = c_function(<PyObject*>read_numpy_switch)(NULL, NULL)
        numpy_switch = answer == TRUE
        drop_reference(answer)
    return numpy_switch


cdef void explain_to_numpy() noexcept nogil:
    """NumPy is about to raise, and has no hook for that. So this thread's next few calls are
    watched for the making of its error, unless a profiler is watching them already."""
    global calls_to_watch
    if holds_interpreter_lock() and PyThreadState_Get().c_profilefunc == NULL:
        calls_to_watch = 20
        PyEval_SetProfile(<Py_tracefunc>watch_for_array_error, NULL)


cdef int watch_for_array_error(
    PyObject* owner, PyFrameObject* frame, int event, PyObject* result
) except -1:
    global calls_to_watch
    calls_to_watch -= event == PyTrace_CALL or event == PyTrace_C_CALL
    cdef bint is_made = event == PyTrace_RETURN and (
        (<object>frame).f_code.co_qualname == "_ArrayMemoryError.__init__"
    )
    if is_made or calls_to_watch < 0:
        PyEval_SetProfile(NULL, NULL)
    if is_made:
        message, cause = decode(core.last_refusal().message), decode(core.last_refusal().cause)
        explain_array_error((<object>frame).f_locals["self"], message, cause)
    return 0


def wrap_numpy_default(array_api, read_switch):
    """Put our handler inside NumPy's default capsule.

    PyDataMem_SetHandler would reach only the calling context, and no other thread.
    """
    global read_numpy_switch, numpy_switch
    read_numpy_switch, numpy_switch = read_switch, read_switch()
    core.numpy_huge_pages, core.explain_to_numpy = numpy_huge_pages, explain_to_numpy
    cdef void** table = <void**>PyCapsule_GetPointer(array_api, NULL)
    capsule = <object>(<PyObject**>table[DEFAULT_HANDLER])[0]
    cdef void* original = PyCapsule_GetPointer(capsule, "mem_handler")
    PyCapsule_SetPointer(capsule, core.wrap_numpy_handler(<core.NumpyHandler*>original))


# Switching the tracker of core/tracker.hpp.


@cython.final
@cython.no_gc
cdef class Tracker:
    """Counts the ordinary tensors of one device, between `start` and `stop`."""

    cdef core.Tracker* c
    cdef int index

    def __init__(self, Ledger ledger not None, int index):
        Py_INCREF(ledger)  # for good, like the tracker
        self.c, self.index = new core.Tracker(ledger.c[0]), index

    def start(self):
        """Tensors that are live already are then given to `seed`."""
        self.c.start()
        core.trackers[self.index].store(self.c)

    def seed(self, blocks):
        """Each is (address, nbytes, stream)."""
        try:
            for address, nbytes, stream in blocks:
                self.c.seed(address, nbytes, stream)
        finally:
            self.c.finish_seeding()

    def stop(self):
        if core.trackers[self.index].load() == self.c:
            core.trackers[self.index].store(NULL)
        with nogil:
            self.c.stop()


def tracker_api_address():
    return <u64>&core.tracker_api


def share_tags_through(u64 function):
    """On a device the backward pass runs on threads of torch's, which open no tags themselves."""
    core.hand_on_tags.store(<core.HandOnTags>function)
    core.share_tags(open_set().c)
