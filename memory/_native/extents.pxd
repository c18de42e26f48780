cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t as u64, uint32_t

from memory._native.handles cimport Handle
from memory._native.leases cimport Lease
from memory._native.regroup cimport Members
from memory._native.tensors cimport Aliases


@cython.no_gc
cdef class Extent:
    cdef Lease lease
    cdef Aliases aliases
    # Offsets in the block. The storage begins at `origin`, which is `start` unless tensors of
    # several dtypes need it aligned further.
    cdef u64 origin, start, end
    cdef bint listed
    cdef bint uneven  # its tensors have had different ranges
    cdef Members members  # None until it has been regrouped
    # Those of its last export, for `restore_shapes`.
    cdef object dtype
    cdef tuple dims
    cdef u64 offset
    # In the ring of those whose storages do not say when they move.
    cdef PyObject* previous
    cdef PyObject* next
    cdef void** keeper  # the field of the Buffer that keeps it locked: see extents.pyx
    cdef bint is_mixed(self) noexcept
    cdef object open(self, dtype, tuple dims, u64 offset)
    cdef bint lock(self) except -1
    cdef int unlock(self) except -1
    cdef int let_go(self) except -1
    cdef object tensor(self, dtype, tuple dims, u64 offset)
    cdef int set_end(self, u64 end) except -1
    cdef bint is_resizable(self) except -1
    cdef int fix_size(self) except -1
    cdef Py_ssize_t count_tensors(self, bint* storage_is_held) except -1
    cdef bint has_tensor(self, void* tensor) except -1
    cdef object prepare_move(self, tensor, int64_t offset)
    cdef int move(self, tensor, Extent old, prepared) except -1
    cdef bint set_storage_asleep(self, bytes message) except -1
    cdef uint32_t version(self) except? 0
    cdef int set_version(self, uint32_t version) except -1
    cdef int bump_version(self) except -1
    cdef int share_version(self, Extent other) except -1


cdef Extent new_extent(Lease lease, u64 origin, u64 start, u64 end)
cdef bint has_extents(Lease lease) noexcept
cdef int enlist(Extent extent) except -1
cdef void unlist(Extent extent) noexcept
cdef int retire(Extent extent) except -1
cdef void delete_extent_lists(Lease lease) noexcept
cdef list retired_extents(Lease lease)
cdef list extents_in(Lease lease, u64 start, u64 end)
cdef int note_overwritten(Lease lease, u64 start, u64 end) except -1
cdef object export(Lease lease, dtype, tuple dims, u64 offset, u64 nbytes)
cdef object open_extent(Lease lease, dtype, tuple dims, u64 start, u64 end)
cdef object join(Extent extent, dtype, tuple dims, u64 start, u64 end)
cdef object storage_at(Lease lease, u64 offset, u64 nbytes)
cdef void start_watching(Extent extent) noexcept
cdef void stop_watching(Extent extent) noexcept
cdef void before_move() noexcept nogil
cdef int keep_storage(Handle buffer, Lease lease) except -1
cdef void stop_keeping(void* extent) noexcept
