"""Clean-up that ends properly wherever a signal handler raises.

Handlers run between the lines of Python, and never in compiled code. So the loops here can catch an
interrupt, start the clean-up again, and raise the interrupt once that has ended.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport Py_DECREF, Py_INCREF
from posix.unistd cimport getpid

import threading
from _signal import NSIG, getsignal

cdef extern from "Python.h":
    int Py_AddPendingCall(int (*)(void*) except -1, void*)
    object PyMethod_New(object, object)
    unsigned long PyThread_get_thread_native_id()

cdef enum:
    MOST_TRIES = 8  # so that clean-up which hangs can still be escaped

cdef object postponed = None  # an interrupt that a destructor has caught


cdef bint is_main_thread() noexcept:
    return PyThread_get_thread_native_id() == <unsigned long>getpid()


cpdef bint is_interrupt(error) except -1:
    """Whether a signal handler raised it, and not the code that was running."""
    if not is_main_thread():
        return False
    if isinstance(error, (KeyboardInterrupt, SystemExit)):
        return True
    entry = error.__traceback__
    if entry is None or entry.tb_next is None:
        return False
    handlers = {getattr(getsignal(number), "__code__", None) for number in range(1, NSIG)}
    while entry.tb_next is not None:
        caller, entry = entry.tb_frame, entry.tb_next
        if entry.tb_frame.f_code in handlers or was_given(entry.tb_frame, caller):
            return True
    return False


cdef bint was_given(frame, caller) except -1:
    """A handler gets the frame that it interrupts, also if it is a partial or has been replaced."""
    for value in frame.f_locals.values():
        if value is caller or (type(value) is tuple and value and value[-1] is caller):
            return True
    return False


cdef object latest(earlier, later):
    if earlier is not None and later is not None and later is not earlier:
        later.__context__ = earlier
    return earlier if later is None else later


cdef object call_until_done(function, tuple args, int tries, list interrupt):
    """`interrupt[0]` gets what has to be raised afterwards."""
    for _ in range(tries):
        try:
            return function(*args)
        except BaseException as error:
            if not is_interrupt(error):
                raise
            interrupt[0] = latest(interrupt[0], error)


cdef object complete(function, tuple args):
    cdef list interrupt = [None]
    try:
        return call_until_done(function, args, MOST_TRIES, interrupt)
    finally:
        if interrupt[0] is not None:
            raise interrupt.pop()


cdef int raise_postponed(void* unused) except -1:
    global postponed
    error, postponed = postponed, None
    if error is not None:
        raise error
    return 0


cdef void call_in_destructor(function, tuple args, int tries) noexcept:
    """Python would discard an interrupt here, so the main thread raises it at its next line. Any
    other error is printed, as one from `__del__` is."""
    global postponed
    cdef list interrupt = [None]
    if postponed is not None and is_main_thread():  # or else it would be raised inside the call
        interrupt[0], postponed = postponed, None
    try:
        PyErr_CheckSignals()  # likewise
    except BaseException as error:
        interrupt[0] = latest(interrupt[0], error)
    try:
        call_until_done(function, args, tries, interrupt)
    finally:
        if interrupt[0] is not None:
            postponed = latest(postponed, interrupt.pop())
            Py_AddPendingCall(raise_postponed, NULL)


cdef void call_quietly(function, tuple args) noexcept:
    """From a destructor, for code of ours that is harmless to repeat."""
    call_in_destructor(function, args, MOST_TRIES)


cdef void call_back(function, tuple args) noexcept:
    """From a destructor, for the program's own code."""
    call_in_destructor(function, args, 1)


cdef void hand_over(keep, held, tuple args) noexcept:
    """Calls `keep(held, *args)`. A failure leaks `held`, which beats reusing it early."""
    Py_INCREF(held)
    call_quietly(keep_and_let_go, (keep, held, args))


def keep_and_let_go(keep, held, args):
    keep(held, *args)
    Py_DECREF(held)


@cython.final
cdef class Restarted:
    """Stands for a function or a method, which is called again if an interrupt ends it."""

    cdef object function
    cdef bint is_destructor
    cdef dict __dict__

    def __cinit__(self, function, bint is_destructor):
        self.function, self.is_destructor = function, is_destructor

    def __call__(self, /, *args):
        if not self.is_destructor:
            return complete(self.function, args)
        call_quietly(self.function, args)

    def __get__(self, instance, owner):
        return self if instance is None else PyMethod_New(self, instance)


@cython.final
cdef class Ignoring:
    """`contextlib.suppress`, but for what a signal handler raises."""

    cdef tuple kinds

    def __cinit__(self, *kinds):
        self.kinds = kinds

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        return isinstance(error, self.kinds) and not is_interrupt(error)


cdef object this_thread = threading.local()


cdef list open_blocks(scope):
    holder = this_thread if scope._per_thread else scope
    return holder.__dict__.setdefault("_open_blocks", [])


@cython.final
cdef class Undo:
    """The steps that close a `memory.Scope`. The last that was added runs first."""

    cdef list steps, among

    def __cinit__(self):
        self.steps = []

    def add(self, function, *args):
        """Have `function(*args)` called at the end. Add it before the change that it undoes.

        It is called again if an interrupt ends it, so a repeat must be harmless.
        """
        self.steps.append((function, args, MOST_TRIES))

    def enter(self, manager):
        """Enter a context manager, which is left at the end. Gives what `with` would."""
        leave = type(manager).__exit__
        if leave is close_scope:
            return manager._open(self)
        result = type(manager).__enter__(manager)
        self.steps.append((leave, (manager, None, None, None), 1))
        return result

    def _keep_for(self, scope):
        self.among = open_blocks(scope)
        self.among.append(self)

    cpdef _run(self):
        cdef list interrupt = [None]
        if self.among is not None:
            self.among.remove(self)
            self.among = None
        failure = None
        while self.steps:
            function, args, tries = self.steps.pop()
            try:
                call_until_done(function, args, tries, interrupt)
            except BaseException as error:
                failure = latest(failure, error)
        if (failure := latest(failure, interrupt.pop())) is not None:
            raise failure


@cython.binding(True)
def close_scope(self, *exception):
    """An `__exit__`. One in Python could be interrupted before its first line."""
    cdef list blocks = open_blocks(self)
    if blocks:
        (<Undo>blocks[-1])._run()


@cython.binding(True)
def enter_open_scope(self):
    """The `__enter__` of a scope that was opened when it was made."""
    return self
