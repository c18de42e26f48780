# Switching the torch and NumPy hooks of core/hooks.hpp and core/numpy_handler.hpp.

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
# The pools that outlive everything, until their bins have been discarded.
cdef set kept_pools = set()


cdef int keep_for_good(Pool pool) except -1:
    """For one that a hooked block or the collector reaches, with no Python reference."""
    if pool not in kept_pools:
        for each in list(kept_pools):
            if core.discard_bins((<Pool>each).c[0]):
                kept_pools.discard(each)
        kept_pools.add(pool)
        Py_INCREF(pool)
    return 0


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
        message, cause = decode(core.last_refusal.message), decode(core.last_refusal.cause)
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
