"""What the handles of a block share, and the tensors that belong to no extent."""

cimport cython
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint64_t as u64

from memory._native.checks cimport exiting, itemsize_of
from memory._native.handles cimport Handle
from memory._native.leases cimport Lease, Source
from memory._native.plain_extents cimport contiguous_strides, device_bytes
from memory._native.tensors cimport (
    Aliases, Bytes, Layout, NO_DEVICE, fill_layout, impl_of, import_torch, loaded_shim, shim,
    shim_tried, taken_over, torch_module,
)

from memory import _torch_private
from memory._forks import no_fork


@cython.final
@cython.no_gc_clear
cdef class Exports:
    """What the handles of one block share, once it has a view or a callback.

    On a device with no addresses the block is a storage of torch's own. `anchor` is then its flat
    tensor, and exports are views of that.
    """

    def __del__(self):
        """The callbacks stay here while a handle lives, where the collector can see them. So this
        also runs when the handles are garbage that only a callback leads to."""
        if self.callbacks is not None:
            self.lease.callbacks = (self.lease.callbacks or []) + self.callbacks
            self.callbacks = None
            self.lease.exports = NULL
            self.anchor = self.lease = None

    def __dealloc__(self):
        if self.lease is not None:
            self.lease.exports = NULL
        self.lease = None  # so that the lease dies with the storage, just ahead of its memory


cdef object view_of_anchor(anchor, dtype, tuple dims, u64 offset):
    cdef u64 itemsize = itemsize_of(dtype)
    with import_torch().inference_mode(False):
        if dtype is not None and anchor.dtype is not dtype:
            spare = anchor.nbytes % itemsize
            anchor = (anchor[:-spare] if spare else anchor).view(dtype)
        start = anchor.storage_offset() + offset // itemsize
        return anchor.as_strided(dims, contiguous_strides(dims), start).detach()


cdef object empty_tensor(Lease lease, dtype, tuple dims):
    """Its storage is torch's own. It holds the lease, by which `place_of` knows it."""
    torch = import_torch()
    device = lease.source.backend.torch_device(lease.source.place.index or 0)
    lease.note_export()
    with torch.inference_mode(False):
        tensor = torch.empty(0, dtype=dtype or torch.uint8, device=device)
        tensor.untyped_storage()._memory_holder = lease
        return tensor.as_strided(dims, contiguous_strides(dims)).detach()


cdef object bytes_for_dlpack(Handle handle):
    """torch takes an import for no alias of anything, so this need not join an extent."""
    cdef Lease lease = handle.live()
    if lease.weak_storage is not None or not handle.size:
        return handle.tensor(None)
    prepare_export(lease)
    if lease.source.host_visible:
        return torch_module.frombuffer(handle.view(), dtype=torch_module.uint8)
    if lease.source.device.type == NO_DEVICE or loaded_shim == NULL:
        flat = device_bytes(lease, handle.offset, handle.size, lease)
        flat.untyped_storage()._memory_view = handle.view()  # which keeps these bytes in use
        return flat
    cdef u64 address = lease.address + handle.offset
    return unlisted_tensor(handle.view(), lease.source, address, handle.size, NULL)


cdef int prepare_export(Lease lease) except -1:
    cdef Source source = lease.source
    if not source.has_exported:
        import_torch()
        with no_fork():
            from memory._native import compiled_aliases
        compiled_aliases.enable()
        if source.device.type != NO_DEVICE and shim() != NULL:
            device_allocator(source)
        source.backend._exports.prepare()
        source.has_exported = shim_tried or source.device.type == NO_DEVICE
    lease.note_export()
    return 0


cdef void* device_allocator(Source source) except? NULL:
    """The one that ordinary tensors of a device come from. Null for the host."""
    if source.allocator == NULL and not source.host_visible:
        device = source.backend.torch_device(source.device.index)
        with _torch_private.without_modes():
            sample = torch_module.empty(0, dtype=torch_module.uint8, device=device)
        source.allocator = loaded_shim.allocator_of(impl_of(sample))
    return source.allocator


cdef Bytes bytes_on(Source source, u64 address, holder) noexcept:
    cdef Bytes borrowed
    borrowed.device, borrowed.data, borrowed.holder = source.device, <void*>address, <void*>holder
    borrowed.nbytes, borrowed.allocator, borrowed.allocation = 0, source.allocator, NULL
    return borrowed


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
