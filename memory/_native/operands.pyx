"""The two ends of a copy: what they may be, their bounds, and the copy between host ends."""

cimport cython
from cpython.buffer cimport (
    PyBUF_FORMAT, PyBUF_ND, PyBUF_WRITE, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer,
)
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint64_t as u64
from libc.string cimport memmove, strchr

from memory._native cimport leases, tensors
from memory._native.checks cimport as_size, non_null, span_of
from memory._native.exports cimport TorchAllocation
from memory._native.extents cimport Extent, note_overwritten
from memory._native.handles cimport Handle
from memory._native.leases cimport (
    Lease, has_foreign_copies, lease_around, lease_at, note_foreign, unfinished_among,
    wait_for_copies,
)
from memory._native.plain_extents cimport PlainExtent
from memory._native.sleep cimport sleeping_lease
from memory._native.tensors cimport (
    C10_CUDA, Device, increment_version, is_neg, is_plain_tensor, is_tensor,
    loaded_shim, simple_bytes, storage_of,
)

import os
import re
import sys

from memory import _torch_private
from memory._errors import InvalidTypeError, InvalidValueError

cdef object ZERO = 0


cdef tuple checked_range(tensor, str name):
    try:
        contiguous, address, nbytes = tensor.is_contiguous(), tensor.data_ptr(), tensor.nbytes
    except RuntimeError as error:
        raise InvalidValueError(f"{name} is not a dense tensor: {error}") from None
    if not contiguous:
        raise InvalidValueError(
            f"{name} must be contiguous, got shape {tuple(tensor.shape)} "
            f"with strides {tensor.stride()}"
        )
    if tensor.is_conj():
        raise InvalidValueError(f"{name} is a conjugate view; pass its resolve_conj()")
    # A device written in Python may keep its memory elsewhere, and have no pointer.
    if nbytes and not address and (tensor.is_cpu or tensor.is_meta or not is_plain_tensor(tensor)):
        raise InvalidValueError(f"{name} is a {type(tensor).__name__} with no memory behind it")
    return address, nbytes


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Operand:
    """A byte range in any object that `copy` takes. It keeps that object's memory alive."""

    def __dealloc__(self):
        PyBuffer_Release(&self.buffer)  # harmless when no buffer was taken

    cdef int of_handle(self, Handle handle) except -1:
        self.lease = handle.live()
        self.address = self.lease.address + handle.offset
        self.offset = handle.offset
        self.nbytes = handle.size
        if self.lease.weak_storage is not None:
            self.tensor = handle.exports.anchor
            self.address = self.tensor.data_ptr() + handle.offset
        return 0

    cdef int of_tensor(self, tensor, str name, bint written) except -1:
        self.lease = sleeping_lease(tensor)
        if self.lease is not None:
            return 0
        cdef bint simple = is_plain_tensor(tensor) and simple_bytes(
            tensor, &self.address, &self.nbytes, &self.cuda_index
        )
        self.on_host = self.cuda_index < 0
        if not simple:
            self.address, self.nbytes = checked_range(tensor, name)
            self.on_host = tensor.is_cpu
        if is_neg(tensor):
            raise InvalidValueError(f"{name} is a negative view; pass its resolve_neg()")
        if written and tensor.requires_grad:
            raise InvalidValueError(f"{name} requires grad; pass its detach()")
        self.tensor = tensor
        if not simple and not self.on_host:
            self.lease = lease_of_device_tensor(tensor)
            return 0
        self.lease = lease_at(self.address, self.nbytes)
        if self.lease is None and lease_around(self.address) is not None:
            storage = tensor.untyped_storage()
            if self.address + self.nbytes > storage.data_ptr() + storage.nbytes():
                raise InvalidValueError(
                    f"{name} has shape {tuple(tensor.shape)}, which is more than its block of "
                    f"{storage.nbytes()} bytes holds; a failed resize_ leaves a tensor so"
                )
        return 0

    cdef int of_buffer(self, value, str name, bint written) except -1:
        try:
            try:
                PyObject_GetBuffer(value, &self.buffer, PyBUF_ND | PyBUF_FORMAT)
            except ValueError:  # NumPy has no format for dates
                if getattr(getattr(value, "dtype", None), "hasobject", False):
                    raise
                PyObject_GetBuffer(value, &self.buffer, PyBUF_ND)
        except (BufferError, ValueError) as error:
            raise InvalidValueError(f"{name} must be C-contiguous plain data: {error}") from None
        if written and self.buffer.readonly:
            raise InvalidValueError(f"{name} is a read-only {type(value).__name__}")
        if self.buffer.format != NULL and strchr(self.buffer.format, ord("O")) != NULL:
            if b"O" in re.sub(b":[^:]*:", b"", <bytes>self.buffer.format):
                raise InvalidValueError(f"{name} holds Python objects, not plain data")
        self.address = <u64>self.buffer.buf
        self.nbytes = self.buffer.len
        self.on_host = True
        self.lease = lease_at(self.address, self.nbytes)
        return 0

    cdef int note_write(self) except -1:
        """Tells autograd, also when the block is written through an array or an import."""
        if self.lease is not None:
            start = self.address - self.lease.address
            note_overwritten(self.lease, start, start + self.nbytes)
        if self.tensor is not None:
            increment_version((self.tensor,))
        return 0

    cdef int narrow(self, offset, nbytes, str name, str offset_name) except -1:
        if offset is ZERO and nbytes is None:
            return 0
        cdef u64 start = as_size(offset, offset_name)
        self.nbytes = span_of(self.nbytes, start, nbytes, name)
        self.address += start
        self.offset += start
        return 0

    cpdef list copies_ahead(self, bint writes, stream):
        """The QueuedCopies of other streams that a copy from it, or into it, must follow."""
        if not has_foreign_copies() if self.lease is None else self.lease.queued is None:
            return None
        return leases.copies_ahead(self.lease, self.address, self.nbytes, writes, stream)

    cpdef note_queued(self, stream, event, bint writes):
        if self.lease is not None and self.nbytes:
            leases.note_queued(self.lease, self.address, self.nbytes, stream, event, writes)
        elif self.address and self.nbytes:
            self.queued = note_foreign(self.address, self.nbytes, stream, event, writes)

    cdef int wait_on_host(self, bint writes) except -1:
        if self.lease is not None:
            leases.wait_on_host(self.lease, self.address, self.nbytes, writes)
        elif self.on_host and has_foreign_copies():
            wait_for_copies(None, self.address, self.nbytes, writes)
        return 0

    cpdef bint hold_memory(self) except -1:
        """False for a host tensor whose memory a resize could still free."""
        if self.lease is not None or not self.on_host or self.tensor is None:
            return True
        self.memory_hold = self.memory_hold or tensors.hold_memory(self.tensor)
        return self.memory_hold is not None

    cdef int forget_finished_copies(self) except -1:
        if self.lease is not None and self.lease.queued is not None:
            unfinished_among(self.lease, list(self.lease.queued))
        return 0

    cdef bint record_with_torch(self, Device device, int64_t stream) except -1:
        """torch's own record_stream, for device memory. False if the memory is not torch's."""
        cdef TorchAllocation owner
        if self.lease is None:
            storage = storage_of(self.tensor) if self.cuda_index >= 0 else 0
            return storage != 0 and loaded_shim.record_storage(<void*><u64>storage, device, stream)
        if type(self.lease.owner) is not TorchAllocation:
            return False
        owner = self.lease.owner
        return loaded_shim.record_allocation(owner.allocation, device, stream)


cpdef Operand operand(value, str name, bint written=False):
    cdef Operand result = Operand.__new__(Operand)
    result.cuda_index = -1
    if is_plain_tensor(value):
        result.of_tensor(value, name, written)
    elif isinstance(value, Handle):
        result.of_handle(value)
    elif PyObject_CheckBuffer(value):
        result.of_buffer(value, name, written)
    elif is_tensor(value):
        result.of_tensor(value, name, written)
    else:
        raise InvalidTypeError(
            f"{name} must be a handle, a tensor, an array or bytes, got {type(value).__name__}"
        )
    if result.lease is not None:
        result.lease.check_awake()
        result.on_host = not result.lease.source.stream_ordered
        if result.lease.source.device.type == C10_CUDA:
            result.cuda_index = result.lease.source.device.index
    return result


cdef Lease lease_held_by(storage):
    """For one that has no address to be known by. It may have moved off the block since."""
    holder = getattr(storage, "_memory_holder", None)
    if type(holder) is PlainExtent:
        has_moved = storage.data_ptr() != (<PlainExtent>holder).address
        return None if has_moved else (<Extent>holder).lease
    if holder is None or (storage.nbytes() and storage.resizable() and not holder.in_torch_storage):
        return None
    return holder


cdef Lease lease_of_device_tensor(tensor):
    """Its pointer may be a handle, as on MPS, and so match an address of another place."""
    storage = tensor.untyped_storage()
    cdef Lease lease = lease_held_by(storage)
    if lease is not None:
        return lease
    lease = lease_around(storage.data_ptr())
    if lease is None or lease.source.host_visible:
        return None
    index = lease.source.place.index or 0
    return lease if lease.source.backend.torch_device(index) == tensor.device else None


cpdef Lease locate(value):
    """The lease behind a handle, or behind any tensor or array, however strided; or None."""
    if isinstance(value, Handle):
        return (<Handle>value).held()
    if is_tensor(value):
        if not _torch_private.has_storage(value):
            return None
        if (lease := sleeping_lease(value)) is not None:
            return lease
        if not value.is_cpu:
            return lease_of_device_tensor(value)
        storage = value.untyped_storage()
        return lease_held_by(storage) or lease_around(storage.data_ptr())
    interface = getattr(value, "__array_interface__", None)
    if interface is not None:
        return lease_around(interface["data"][0])
    return operand(value, "the memory").lease


cpdef move_bytes(u64 dst, u64 src, u64 nbytes):
    if nbytes >= 65536:
        with nogil:
            memmove(<void*>dst, <void*>src, nbytes)
    elif nbytes:
        memmove(<void*>dst, <void*>src, nbytes)


cdef extern from "cpython/python_state.hpp":
    bint may_be_forked "dm::may_be_forked"()

# One core cannot saturate the memory bus, so large copies borrow torch's threads. Not in a forked
# child, though, where OpenMP's threads are gone and it would wait for them for ever.
cdef long unforked_pid = 0 if may_be_forked() else os.getpid()


cdef move_bytes_at_once(u64 dst, u64 src, u64 nbytes):
    if nbytes < 1 << 20 or max(dst, src) - min(dst, src) < nbytes:
        return move_bytes(dst, src, nbytes)
    torch = sys.modules.get("torch")
    if torch is None or torch.get_num_threads() == 1 or os.getpid() != unforked_pid:
        return move_bytes(dst, src, nbytes)
    with _torch_private.without_modes():
        target = torch.frombuffer(memory_at(dst, nbytes), dtype=torch.uint8)
        target.copy_(torch.frombuffer(memory_at(src, nbytes), dtype=torch.uint8))


cpdef memory_at(u64 address, u64 nbytes):
    """A memoryview that holds nothing."""
    return PyMemoryView_FromMemory(non_null(address), nbytes, PyBUF_WRITE)


cdef require_committed(Operand end, str name):
    start = end.address - end.lease.address
    if not end.lease.source.addressable and end.tensor is not None:
        return  # its address says nothing of where it lies
    end.lease.owner.require_committed(start, end.nbytes, name)


@cython.final
cdef class Copier:
    """The `copy` slot. What involves a device or a stream goes to `route`."""

    cdef object route

    def __init__(self, route):
        self.route = route

    def copy(self, dst, src, nbytes=None, *, dst_offset=0, src_offset=0, stream=None):
        cdef Operand target = operand(dst, "dst", True), source = operand(src, "src")
        source.narrow(src_offset, nbytes, "src", "src_offset")
        length = None if dst_offset is ZERO and source.nbytes == target.nbytes else source.nbytes
        target.narrow(dst_offset, length, "dst", "dst_offset")
        if source.lease is not None and source.lease.sparse:
            require_committed(source, "src")
        if target.lease is not None and target.lease.sparse:
            require_committed(target, "dst")
        event = None
        if stream is None:
            target.wait_on_host(True)
            source.wait_on_host(False)
        if stream is None and target.on_host and source.on_host:
            move_bytes_at_once(target.address, source.address, source.nbytes)
        else:
            event = self.route(target, source, stream)
        if source.nbytes:
            target.note_write()
        return event
