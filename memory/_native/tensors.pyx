"""Looking at a tensor without importing torch, and in one C call where torch allows it.
Asked one by one, a copy's questions would cost more than Tensor.copy_ does.
"""

cimport cython
from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyObject_TypeCheck, PyTypeObject, Py_TYPE
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_DECREF
from libc.stdint cimport int32_t, int64_t, uint64_t as u64, uint16_t, uint32_t, uint8_t
from libcpp.vector cimport vector

from memory._native.checks cimport exiting, is_running, itemsize_of
from memory._native.extents cimport before_move
from memory._native.sleep cimport before_refused_move

import sys

from memory import _torch_private
from memory._errors import BackendError
from memory._forks import no_fork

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
torch_module = Tensor = Parameter = is_neg = is_cpu = None
increment_version = storage_address = storage_uses = None
private = None  # _torch_private.TensorCalls
cdef ExchangeApi* exchange = NULL


cdef object import_torch():
    global torch_module, Tensor, Parameter, is_neg, is_cpu, exchange
    global private, increment_version, storage_address, storage_uses
    cdef ExchangeApi* api
    if torch_module is None:
        with no_fork():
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


# The tensor shim, which is loaded when it is first needed. Without it the same work is done through
# torch's Python interface.

loaded_shim = NULL
shim_tried = False
cdef dict scalar_types = {}
cdef vector[int64_t] sizes  # of the tensor that is being made, under the interpreter lock


cdef TensorApi* shim() except? NULL:
    global loaded_shim, shim_tried
    cdef u64 address
    if not shim_tried:
        import_torch()
        with no_fork():
            from memory._shims.shim import tensor_table
        try:
            address = tensor_table()
        except Warning:  # the program has made it an error, which must not come again
            shim_tried = True
            raise
        if not shim_tried:  # all threads go by the first answer
            loaded_shim, shim_tried = <TensorApi*>address, True
            if address:
                loaded_shim.release = release_holder
                loaded_shim.before_move = before_move
                loaded_shim.before_refused_move = before_refused_move
    return loaded_shim


cdef TensorApi* shim_if_loaded() noexcept:
    """For what may run in a free, which must not wait for a compiler."""
    return loaded_shim


def has_shim():
    return shim() != NULL


cdef void release_holder(void* holder) noexcept nogil:
    if is_running():
        with gil:
            Py_DECREF(<object>holder)


cdef object shim_failure():
    return BackendError((<bytes>loaded_shim.failure()).decode("utf-8", "replace"))


cdef object last_scalar_dtype = ...
cdef int last_scalar_type


cdef inline int scalar_type(dtype) except -1:
    global last_scalar_dtype, last_scalar_type
    if dtype is not last_scalar_dtype:
        last_scalar_type, last_scalar_dtype = find_scalar_type(dtype), dtype
    return last_scalar_type


cdef int find_scalar_type(dtype) except -1:
    found = scalar_types.get(dtype)
    if found is None:
        with _torch_private.without_modes():
            sample = torch_module.empty(0, dtype=dtype or torch_module.uint8, device="cpu")
        found = loaded_shim.scalar_type_of(impl_of(sample))
        scalar_types[dtype] = found
    return found


cdef int fill_layout(Layout* layout, dtype, tuple dims, u64 offset) except -1:
    """`offset` is in bytes. It is good until Python next runs."""
    layout.scalar_type = scalar_type(dtype)
    layout.offset = offset // itemsize_of(dtype) if offset else 0
    sizes.clear()
    for dim in dims:
        sizes.push_back(dim)
    layout.ndim, layout.sizes = sizes.size(), sizes.data()
    return 0


cdef object taken_over(void* tensor):
    if tensor == NULL:
        raise shim_failure()
    result = <object>tensor
    Py_DECREF(result)
    return result


@cython.final
@cython.no_gc
cdef class MemoryHold:
    cdef void* hold

    def __dealloc__(self):
        if self.hold != NULL and not exiting():
            loaded_shim.end_hold(self.hold)


cpdef hold_memory(tensor):
    """Keeps a host tensor's memory, even if its storage is resized or shared. None with no shim."""
    cdef u64 storage = storage_of(tensor)
    if not storage or shim() == NULL:
        return None
    cdef MemoryHold held = MemoryHold.__new__(MemoryHold)
    held.hold = loaded_shim.hold_memory(<void*>storage)
    if held.hold == NULL:
        raise MemoryError(shim_failure())
    return held
