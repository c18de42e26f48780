from memory._native.leases cimport Lease


cdef dict sleeping_extents
cdef str asleep_message(Lease lease)
cdef Lease sleeping_lease(tensor)
cdef int set_tensors_asleep(Lease lease, bint asleep) except -1
cdef void before_refused_move() noexcept nogil
