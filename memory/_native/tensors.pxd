from libc.stdint cimport int64_t, uint64_t as u64, uint32_t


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


cdef object torch_module
cdef object Tensor
cdef object Parameter
cdef object is_neg
cdef object is_cpu
cdef object increment_version
cdef object storage_address
cdef object storage_uses
cdef object private
cdef TensorApi* loaded_shim
cdef bint shim_tried
cdef object import_torch()
cdef bint is_tensor(value) except -1
cdef void* impl_of(tensor) except? NULL
cdef u64 storage_of(tensor) except? 0
cdef bint is_plain_tensor(value) noexcept
cdef bint is_cpu_tensor(tensor) except -1
cdef bint simple_bytes(tensor, u64* address, u64* nbytes, int* cuda_index) noexcept
cdef TensorApi* shim() except? NULL
cdef TensorApi* shim_if_loaded() noexcept
cdef object shim_failure()
cdef int fill_layout(Layout* layout, dtype, tuple dims, u64 offset) except -1
cdef object taken_over(void* tensor)
cpdef hold_memory(tensor)
