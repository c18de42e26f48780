cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t as u64


cdef extern from "_shims/tensor_api.hpp" nogil:
    const int64_t NO_STREAM "DM_NO_STREAM"

    ctypedef struct Device "dm_device":
        int type, index

    ctypedef struct Layout "dm_layout":
        int scalar_type
        size_t ndim
        const int64_t* sizes
        int64_t offset

    ctypedef struct Bytes "dm_bytes":
        Device device
        void* data
        size_t nbytes
        void* holder
        void* allocator
        void* allocation

    ctypedef struct Aliases "dm_aliases":
        void* storage
        void* version

    ctypedef struct TensorApi "dm_tensor_api":
        void (*release)(void*) noexcept
        void (*before_move)() noexcept
        void (*before_refused_move)() noexcept
        void* (*tensor_at)(const Bytes*, const Layout*, Aliases*) noexcept
        void* (*tensor_in)(Aliases*, const Layout*) noexcept
        bint (*lock)(Aliases*, const void*) noexcept
        void (*unlock)(Aliases*) noexcept
        bint (*is_idle)(Aliases*, const void* data, const void* holder) noexcept
        void (*forget)(Aliases*) noexcept
        void (*set_nbytes)(Aliases*, size_t) noexcept
        bint (*is_resizable)(Aliases*) noexcept
        void (*fix_size)(Aliases*) noexcept
        size_t (*storage_users)(Aliases*, void**) noexcept
        bint (*set_asleep)(Aliases*, const char*, void*) noexcept
        void (*move_tensor)(void*, Aliases*, Aliases*, int64_t) noexcept
        void (*release_holder)(Aliases*) noexcept
        bint (*has_tensor)(Aliases*, void*) noexcept
        bint (*reshape)(void*, const Layout*) noexcept
        uint32_t (*version)(Aliases*) noexcept
        void (*set_version)(Aliases*, uint32_t) noexcept
        void (*bump_version)(Aliases*) noexcept
        void (*share_version)(Aliases*, Aliases*) noexcept
        void* (*allocate)(void*, Device, int64_t, size_t, u64*) noexcept nogil
        void (*free)(void*) noexcept
        bint (*record_allocation)(void*, Device, int64_t) noexcept
        bint (*record_storage)(void*, Device, int64_t) noexcept
        int64_t (*current_stream)(Device) noexcept
        void* (*hold_memory)(void*) noexcept
        void (*end_hold)(void*) noexcept
        int (*scalar_type_of)(void*) noexcept
        void* (*allocator_of)(void*) noexcept
        const char* (*failure)() noexcept


# Values of c10::DeviceType.
cdef enum:
    NO_DEVICE = -1
    C10_CPU = 0
    C10_CUDA = 1


cdef class Lease


# Here too, or the collector would clear a Pool's ledger before its __dealloc__ has used it.
@cython.no_gc
cdef class Source:
    cdef readonly object place, backend
    cdef readonly bint host_visible
    cdef readonly bint has_shim_tensors  # on a device of torch's
    cdef bint stream_ordered, addressable
    cdef Device device  # of its tensors, if the shim can make them
    cdef void* allocator  # torch's for that device, once it has been needed
    cdef object reuse
    cdef public object before_free  # None, or what to call with a handle at its `free`
    cdef int64_t stream_id  # torch's number for the stream of its blocks, or NO_STREAM
    cdef bint has_exported, has_unrecordable
    cdef bint is_device_on_cpu(self) noexcept
    cdef void take_back(self, Lease lease) noexcept


@cython.final
cdef class Lease:
    cdef void* block
    cdef readonly u64 address, nbytes
    cdef readonly Source source
    cdef readonly object owner, stream
    cdef readonly list streams
    cdef public bint torch_orders  # torch's allocator keeps it from reuse under recorded streams
    # On the host, the stream that it was made for. On a device, the last that took it as a
    # workspace. They share a field, since each costs every allocation a few nanoseconds.
    cdef public object last_stream
    cdef int64_t last_stream_id  # torch's number for that, or for its own
    cdef list queued  # of QueuedCopy
    # On a device with no addresses the block is a storage of torch's own, which holds the lease.
    cdef object weak_storage
    cdef void* exports  # the block's Exports, borrowed, while it has one
    # Its Extents, borrowed: the only one, or else a map of them.
    cdef void* only_extent
    cdef void* extents
    cdef void* retired_extents  # a set of those that get no more tensors
    cdef list callbacks
    cdef readonly bint exported, asleep
    cdef bint indexed, borrowed
    cdef bint plain  # its extents are PlainExtents
    cdef bint unrecordable  # it has had a storage whose streams torch's allocator ignores
    cdef public bint is_batch  # a DataLoader's worker made it
    cdef void note_export(self) except *
    cdef void check_awake(self) except *
    cpdef use_on(self, stream)


@cython.final
cdef class TorchAllocation:
    cdef void* allocation
    cdef readonly u64 address
    cdef u64 nbytes
    cdef Source source


@cython.final
cdef class QueuedCopy:
    cdef readonly object stream, event
    cdef u64 start, end  # addresses
    cdef bint writes
    cdef bint is_foreign  # it is among `foreign_copies`


@cython.final
cdef class Exports:
    cdef Lease lease
    cdef object anchor
    cdef Py_ssize_t anchor_uses  # of its storage, with no export alive
    cdef list callbacks


cdef class Handle:
    cdef Lease lease  # until it has `exports`, which then holds the lease
    cdef Exports exports
    cdef u64 offset, size
    # The Extent whose storage a Buffer keeps for its next tensor, borrowed. It is here because only
    # classes of this size share the free list.
    cdef void* kept

    @cython.final
    cdef Lease held(self)

    @cython.final
    cdef Lease live(self)

    cdef Exports shared(self)
    cdef object make_tensor(self, dtype, tuple dims, u64 offset, u64 nbytes, bint is_workspace)


cdef class Allocation(Handle):
    cpdef _take_over(self, Allocation other)
    cpdef bint _is_only_holder(self) except -1


@cython.final
cdef class Operand:
    cdef readonly u64 address, nbytes
    cdef readonly u64 offset  # from the start of `tensor`
    cdef readonly Lease lease  # None when the memory is not ours
    cdef readonly object tensor  # a tensor that holds the range, if there is one
    cdef readonly bint on_host
    cdef int cuda_index  # -1 unless it is known to be on a CUDA or ROCm device
    # For memory that is not ours: its queued copy, which must be kept until that is done.
    cdef readonly QueuedCopy queued
    cdef object memory_hold
    cdef Py_buffer buffer
    cdef int of_handle(self, Handle handle) except -1
    cdef int of_tensor(self, tensor, str name, bint written) except -1
    cdef int of_buffer(self, value, str name, bint written) except -1
    cdef int note_write(self) except -1
    cdef int narrow(self, offset, nbytes, str name, str offset_name) except -1
    cpdef list copies_ahead(self, bint writes, stream)
    cpdef note_queued(self, stream, event, bint writes)
    cdef int forget_finished_copies(self) except -1
    cdef int wait_on_host(self, bint writes) except -1
    cdef int hold_memory(self) except -1
    cdef bint record_with_torch(self, Device device, int64_t stream) except -1


cdef TensorApi* shim() except? NULL
cdef TensorApi* shim_if_loaded() noexcept
cdef object shim_failure()
cdef Allocation new_allocation(Source source, stream)
cdef void* device_allocator(Source source) except? NULL
cpdef Allocation handle_at(u64 address)
cdef u64 as_size(value, str name) except? 0
cpdef str check_tag_name(name)
cdef bint exiting() noexcept
cdef bint has_foreign_copies() noexcept
