# Looking at a tensor without importing torch, and in one C call where torch allows it.
# Asked one by one, a copy's questions would cost more than Tensor.copy_ does.

# From DLPack 1.x: DLTensor, and the start of DLPackExchangeAPI.
cdef struct DLTensor:
    void* data
    int32_t device_type, device_id, ndim
    uint8_t type_code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    u64 byte_offset

cdef struct ExchangeApi:
    uint32_t major, minor
    void* unused[4]
    int (*describe)(void* tensor, DLTensor* out) noexcept

cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_ROCM = 10
    DL_COMPLEX = 5

# Set when torch is first needed, or the first tensor is seen.
cdef object torch_module = None, Tensor = None, Parameter = None, is_neg = None, is_cpu = None
cdef object increment_version = None, storage_address = None, storage_uses = None
cdef object private = None  # _torch_private.TensorCalls
cdef ExchangeApi* exchange = NULL


cdef object import_torch():
    global torch_module, Tensor, Parameter, is_neg, is_cpu, exchange
    global private, increment_version, storage_address, storage_uses
    cdef ExchangeApi* api
    if torch_module is None:
        import torch
        capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
            api = <ExchangeApi*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
            if api.major == 1 and api.describe != NULL:
                exchange = api
        private = _torch_private.TensorCalls()
        increment_version = private.increment_version
        storage_address, storage_uses = private.storage_address, private.storage_uses
        is_neg, is_cpu = torch.Tensor.is_neg, torch.Tensor.is_cpu
        Parameter, Tensor, torch_module = torch.nn.Parameter, torch.Tensor, torch
    return torch_module


cdef bint is_tensor(value) except -1:
    if torch_module is None:
        if sys.modules.get("torch") is None:
            return False
        import_torch()
    return PyObject_TypeCheck(value, <PyTypeObject*>Tensor)


def is_torch_tensor(value):
    return is_tensor(value)


cdef void* impl_of(tensor) except? NULL:
    """Its c10::TensorImpl."""
    return <void*><u64>private.tensor_address(tensor)


cdef u64 storage_of(tensor) except? 0:
    """The address of its c10::StorageImpl, or 0 if it has none."""
    try:
        return storage_address(tensor)
    except RuntimeError:
        return 0


cdef bint is_plain_tensor(value) noexcept:
    return type(value) is Tensor or type(value) is Parameter


cdef bint is_cpu_tensor(tensor) except -1:
    """For a plain tensor. It spares the search for the attribute."""
    return Py_TYPE(is_cpu).tp_descr_get(is_cpu, tensor, None) is True


cdef bint simple_bytes(tensor, u64* address, u64* nbytes, int* cuda_index) noexcept:
    """The range of a contiguous, real, non-empty tensor on the CPU or on CUDA. False leaves it to
    the slow way."""
    cdef DLTensor view
    if exchange == NULL or exchange.describe(<void*>tensor, &view) != 0:
        PyErr_Clear()
        return False
    if view.device_type not in (DL_CPU, DL_CUDA, DL_ROCM) or view.data == NULL:
        return False
    if view.type_code == DL_COMPLEX or view.bits % 8 or (view.ndim and view.strides == NULL):
        return False
    cdef int64_t count = 1
    cdef int axis
    for axis in range(view.ndim - 1, -1, -1):
        if view.shape[axis] != 1 and view.strides[axis] != count:
            return False
        count *= view.shape[axis]
    address[0] = <u64>view.data + view.byte_offset
    nbytes[0] = count * (view.bits // 8) * view.lanes
    cuda_index[0] = -1 if view.device_type == DL_CPU else view.device_id
    return True
