# The tensor shim, which is loaded when it is first needed. Without it the same work is done through
# torch's Python interface.

cdef TensorApi* loaded_shim = NULL
cdef bint shim_tried = False
cdef dict scalar_types = {}
cdef vector[int64_t] sizes  # of the tensor that is being made, under the interpreter lock


cdef TensorApi* shim() except? NULL:
    global loaded_shim, shim_tried
    cdef u64 address
    if not shim_tried:
        import_torch()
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


cdef void* device_allocator(Source source) except? NULL:
    """The one that ordinary tensors of a device come from. Null for the host."""
    if source.allocator == NULL and not source.host_visible:
        device = source.backend.torch_device(source.device.index)
        with _torch_private.without_modes():
            sample = torch_module.empty(0, dtype=torch_module.uint8, device=device)
        source.allocator = loaded_shim.allocator_of(impl_of(sample))
    return source.allocator


cdef inline int fill_layout(Layout* layout, dtype, tuple dims, u64 offset) except -1:
    """`offset` is in bytes. It is good until Python next runs."""
    layout.scalar_type = scalar_type(dtype)
    layout.offset = offset // itemsize_of(dtype) if offset else 0
    sizes.clear()
    for dim in dims:
        sizes.push_back(dim)
    layout.ndim, layout.sizes = sizes.size(), sizes.data()
    return 0


cdef inline Bytes bytes_on(Source source, u64 address, holder) noexcept:
    cdef Bytes borrowed
    borrowed.device, borrowed.data, borrowed.holder = source.device, <void*>address, <void*>holder
    borrowed.nbytes, borrowed.allocator, borrowed.allocation = 0, source.allocator, NULL
    return borrowed


cdef inline object taken_over(void* tensor):
    if tensor == NULL:
        raise shim_failure()
    result = <object>tensor
    Py_DECREF(result)
    return result


cdef object unlisted_tensor(holder, Source source, u64 address, u64 nbytes, void* allocation):
    """Flat bytes for a copy or for DLPack. torch takes them for no alias of any export."""
    cdef Layout layout
    cdef Aliases aliases = Aliases(NULL, NULL)
    device_allocator(source)
    cdef Bytes borrowed = bytes_on(source, address, holder)
    borrowed.nbytes, borrowed.allocation = nbytes, allocation
    fill_layout(&layout, None, (nbytes,), 0)
    Py_INCREF(holder)
    cdef void* tensor = loaded_shim.tensor_at(&borrowed, &layout, &aliases)
    loaded_shim.forget(&aliases)
    return taken_over(tensor)


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class TorchAllocation:
    """The owner of a block under the strategy `torch`. It goes back to torch with this object."""

    def __dealloc__(self):
        if self.allocation != NULL and not exiting():
            loaded_shim.free(self.allocation)

    @property
    def handle(self):
        return unlisted_tensor(self, self.source, self.address, self.nbytes, self.allocation)
