cimport cython
from libc.stdint cimport int64_t, uint64_t as u64


cdef extern from "core/tensor_api.hpp" nogil:
    const int64_t NO_STREAM "DM_NO_STREAM"

    ctypedef struct Device "dm_device":
        int type, index

    ctypedef struct Layout "dm_layout":
        int scalar_type
        size_t ndim
        const int64_t* sizes
        int64_t offset

    ctypedef struct TensorApi "dm_tensor_api":
        void (*release_borrowed)(void*) noexcept
        void (*release_allocated)(void*) noexcept
        void* (*tensor_at)(Device, void*, size_t, void*, const Layout*, void**) noexcept
        void* (*tensor_in)(void*, const Layout*, void**) noexcept
        void (*bump_version)(void**) noexcept
        void (*drop_version)(void**) noexcept
        void* (*allocate)(void*, Device, int64_t, size_t, void*, u64*) noexcept nogil
        void (*drop_storage)(void*) noexcept
        size_t (*storage_users)(void*, void**) noexcept
        bint (*is_recordable)(void*) noexcept
        bint (*record_stream)(void*, Device, int64_t) noexcept
        int64_t (*current_stream)(Device) noexcept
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
    cdef bint stream_ordered, addressable
    cdef Device device  # of its tensors, if the shim can make them
    cdef bint is_device_on_cpu(self) noexcept
    cdef void take_back(self, Lease lease) noexcept


@cython.final
cdef class Lease:
    cdef void* block
    cdef readonly u64 address, nbytes
    cdef readonly Source source
    cdef readonly object owner, stream
    cdef readonly list streams
    cdef public object host_order  # of a host block that was made for a stream
    # If the block is a storage of torch's own, that holds the lease. The lease then has a pointer
    # to it, or without the shim a weak reference.
    cdef readonly bint in_torch_storage
    cdef void* torch_storage
    cdef object weak_storage
    cdef void* version  # the version counter of the tensors that the shim has made
    cdef void* exports  # the block's Exports, borrowed, while it has one
    cdef list callbacks
    cdef readonly bint exported
    cdef bint indexed, borrowed
    cdef public bint asleep
    cdef void note_export(self) except *
    cdef void check_awake(self) except *
    cpdef use_on(self, stream)


@cython.final
cdef class Exports:
    cdef Lease lease
    cdef void* torch_storage  # a claim on it
    cdef object anchor
    cdef Py_ssize_t anchor_uses  # of a storage of torch's own, with no export alive
    cdef dict templates  # (dtype, dims, offset) -> a list of them
    cdef tuple last_key
    cdef list last_templates
    cdef list callbacks
    cdef list templates_for(self, dtype, tuple dims, u64 offset)
    cdef object make_tensor(self, dtype, tuple dims, u64 offset)
    cdef object new_template(self, dtype, tuple dims, u64 offset)
    cdef bint drop_own_tensors(self) except -1
    cdef void drop_storage(self) noexcept


cdef class Handle:
    cdef Lease lease  # until it has `exports`, which then holds the lease
    cdef Exports exports
    cdef u64 offset, size
    cdef Lease held(self)
    cdef Lease live(self)
    cdef Exports shared(self)
    cdef object make_tensor(self, dtype, tuple dims, u64 offset, u64 nbytes)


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
    cdef Exports exports  # which keeps a storage of torch's own
    cdef Py_buffer buffer
    cdef int of_handle(self, Handle handle) except -1
    cdef int of_tensor(self, tensor, str name, bint written) except -1
    cdef int of_buffer(self, value, str name, bint written) except -1
    cdef int note_write(self) except -1
    cdef int narrow(self, offset, nbytes, str name, str offset_name) except -1
    cdef bint record_with_torch(self, Device device, int64_t stream) except -1


cdef TensorApi* shim() except? NULL
cdef TensorApi* shim_if_loaded() noexcept
cdef object shim_failure()
cdef Allocation new_allocation(Source source, stream)
cpdef Allocation handle_at(u64 address)
cdef u64 as_size(value, str name) except? 0
cpdef str check_tag_name(name)
cdef bint exiting() noexcept
cdef void call_quietly(function, tuple args) noexcept
cdef bint cpu_tensors_may_be_on_devices() noexcept
cdef bint is_plain_tensor(value) noexcept
cdef bint is_cpu_tensor(tensor) except -1
