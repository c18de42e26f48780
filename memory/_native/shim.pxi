# The tensor shim, which is loaded when it is first needed. Without it the same work is done through
# torch's Python interface.

cdef object shim_loader = None
cdef TensorApi* loaded_shim = NULL
cdef bint shim_tried = False
cdef dict scalar_types = {}
cdef vector[int64_t] sizes  # of the tensor that is being made, under the interpreter lock


def set_shim_loader(loader):
    """`loader()` gives the address of the shim's table, or 0."""
    global shim_loader
    shim_loader = loader


cdef TensorApi* shim() except? NULL:
    global loaded_shim, shim_tried
    cdef u64 address
    if not shim_tried and shim_loader is not None:
        import_torch()
        try:
            address = shim_loader()
        except Warning:  # the program has made it an error, which must not come again
            shim_tried = True
            raise
        if not shim_tried:  # all threads go by the first answer
            loaded_shim, shim_tried = <TensorApi*>address, True
            if address:
                loaded_shim.release_borrowed = release_borrowed
                loaded_shim.release_allocated = release_allocated
    return loaded_shim


cdef TensorApi* shim_if_loaded() noexcept:
    """For what may run in a free, which must not wait for a compiler."""
    return loaded_shim


def has_shim():
    return shim() != NULL


cdef void release_borrowed(void* lease) noexcept nogil:
    if is_running():
        with gil:
            Py_DECREF(<object>lease)


cdef void release_allocated(void* lease) noexcept nogil:
    if is_running():
        with gil:
            (<Lease>lease).torch_storage = NULL
            Py_DECREF(<object>lease)


cdef object shim_failure():
    return BackendError((<bytes>loaded_shim.failure()).decode("utf-8", "replace"))


cdef int scalar_type(dtype) except -1:
    found = scalar_types.get(dtype)
    if found is None:
        with _torch_private.without_modes():
            sample = torch_module.empty(0, dtype=dtype or torch_module.uint8, device="cpu")
        found = loaded_shim.scalar_type_of(<void*><u64>_torch_private.tensor_address(sample))
        scalar_types[dtype] = found
    return found


cdef object shim_tensor(Lease lease, dtype, tuple dims, u64 offset, u64 nbytes):
    """A view of the block's storage if that is torch's, and otherwise a storage of its own."""
    cdef Layout layout
    cdef void* tensor
    layout.scalar_type, layout.offset = scalar_type(dtype), 0
    if lease.in_torch_storage and offset:
        layout.offset = offset // itemsize_of(dtype)
    sizes.clear()
    for dim in dims:
        sizes.push_back(dim)
    layout.ndim, layout.sizes = sizes.size(), sizes.data()
    if not lease.in_torch_storage:
        Py_INCREF(lease)
        tensor = loaded_shim.tensor_at(
            lease.source.device, <void*>(lease.address + offset), nbytes, <void*>lease, &layout,
            &lease.version,
        )
    elif lease.torch_storage == NULL:
        raise FreedError(f"this block of {lease.nbytes} bytes has been freed")
    else:
        tensor = loaded_shim.tensor_in(lease.torch_storage, &layout, &lease.version)
    if tensor == NULL:
        raise shim_failure()
    result = <object>tensor
    Py_DECREF(result)
    return result


cdef bint has_other_users(void* storage) noexcept:
    """Beside one claim. Its Python object lives as long as it does, and need not be in use."""
    cdef void* python_object = NULL
    cdef size_t users = loaded_shim.storage_users(storage, &python_object)
    if python_object != NULL and references(<PyObject*>python_object) == 1:
        users -= 1
    return users > 1
