# The lease: the one object whose death gives a block back.

# Exported leases by address, to recognise our memory in a tensor or an array.
# Borrowed references, guarded by the interpreter lock, and never destroyed.
cdef ordered_map[u64, PyObject*]* exported = new ordered_map[u64, PyObject*]()
# How many of them are on a device, and yet export CPU tensors.
cdef Py_ssize_t device_leases_with_cpu_tensors = 0


cdef bint cpu_tensors_may_be_on_devices() noexcept:
    return device_leases_with_cpu_tensors != 0


cdef Lease lease_at(u64 address, u64 nbytes):
    cdef Lease lease = lease_around(address)
    return lease if lease is not None and address + nbytes <= lease.address + lease.nbytes else None


cdef Lease lease_around(u64 address):
    cdef ordered_map[u64, PyObject*].iterator found = exported.upper_bound(address)
    if found == exported.begin():
        return None
    predecrement(found)
    cdef Lease lease = <Lease>dereference(found).second
    return lease if address < lease.address + lease.nbytes else None


cdef bint exiting() noexcept:
    return not is_running()


@cython.no_gc
cdef class Source:
    """Where leases come from, and go back to."""

    def __init__(self, place, backend):
        self.place = place
        self.backend = backend
        self.host_visible = backend.host_visible
        self.stream_ordered = not place.is_host
        self.addressable = backend.addressable
        self.device.type = NO_DEVICE if backend._torch is None else backend._torch.c10_device_type
        self.has_shim_tensors = self.device.type != NO_DEVICE
        if self.host_visible:
            self.device.type = C10_CPU
        self.device.index = place.index or 0
        self.stream_id = NO_STREAM

    def growing_pool(self, Lease lease):
        """The Pool that may weigh a larger block in place of this one, or None."""

    cdef bint is_device_on_cpu(self) noexcept:
        return self.host_visible and self.stream_ordered

    cdef void take_back(self, Lease lease) noexcept:
        pass


@cython.no_gc
@cython.freelist(32)
cdef class Lease:
    """The claim on a block that handles, tensors and arrays all share.

    It must not lead to a tensor made from it: the collector cannot see through a storage.
    """

    def __dealloc__(self):
        global device_leases_with_cpu_tensors
        if self.indexed:
            exported.erase(self.address)
        if self.exported:
            device_leases_with_cpu_tensors -= self.source.is_device_on_cpu()
        if self.extents != NULL or self.retired_extents != NULL:
            delete_extent_lists(self)
        if self.block != NULL and not exiting():
            self.source.take_back(self)
        if self.callbacks is not None and not exiting():
            for callback in self.callbacks:
                call_back(callback, ())

    cdef void note_export(self) except *:
        global device_leases_with_cpu_tensors
        if not self.exported:
            self.exported = True
            device_leases_with_cpu_tensors += self.source.is_device_on_cpu()
        if self.indexed or not self.nbytes or not self.source.addressable:
            return
        if lease_around(self.address) is None:  # a user's allocator may hand out part of our block
            dereference(exported)[self.address] = <PyObject*>self
            self.indexed = True

    cdef void check_awake(self) except *:
        if self.asleep:
            raise StateError(asleep_message(self))

    def set_asleep(self, bint asleep):
        """Our calls on its bytes, and torch's on its tensors, raise while it sleeps."""
        self.asleep = asleep
        set_tensors_asleep(self, asleep)

    @property
    def in_torch_storage(self):
        return self.weak_storage is not None

    def torch_tensor(self):
        """All the bytes of a block that `torch_orders`, as torch's allocator knows them."""
        if self.weak_storage is None:
            return self.owner.handle
        device = self.source.backend.torch_device(self.source.place.index or 0)
        with torch_module.inference_mode(False):
            flat = torch_module.empty(0, dtype=torch_module.uint8, device=device)
            return flat.set_(self.weak_storage())

    def keeper(self):
        """What else it takes to keep the memory: a storage of torch's own is not the lease's."""
        return None if self.weak_storage is None else self.weak_storage()

    def tensor(self, dtype, u64 offset, u64 nbytes):
        """A flat export of 1 byte or more on the host, for which no shim is built."""
        import_torch()
        return export(self, dtype, (nbytes // itemsize_of(dtype),), offset, nbytes)

    def storage(self, u64 offset, u64 nbytes):
        """Likewise, a storage that starts at `offset`."""
        return storage_at(self, offset, nbytes)

    def wait_for_streams(self):
        wait_on_host(self, self.address, self.nbytes, True)

    cpdef use_on(self, stream):
        if self.streams is None:
            self.streams = [stream]
        elif self.streams[-1] is not stream and stream not in self.streams:
            self.streams.append(stream)

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        PyBuffer_FillInfo(buffer, self, <void*>self.address, self.nbytes, 0, flags)
