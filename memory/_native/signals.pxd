cpdef bint is_interrupt(error) except -1
cdef void call_quietly(function, tuple args) noexcept
cdef void call_back(function, tuple args) noexcept
cdef void hand_over(keep, held, tuple args) noexcept
