"""Allocation and View: the handles on a block."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t as u64
from libcpp.string cimport string

from memory._native.checks cimport as_dims, as_size, bytes_in, itemsize_of, non_null, span_of
from memory._native.exports cimport (
    Exports, bytes_for_dlpack, empty_tensor, prepare_export, view_of_anchor,
)
from memory._native.extents cimport export, keep_storage, note_overwritten, stop_keeping
from memory._native.leases cimport (
    Lease, Source, copies_ahead, cpu_tensors_may_be_on_devices, follow_copies, lease_around,
    take_on_current_stream, wait_for_copies, wait_on_host,
)
from memory._native.operands cimport operand
from memory._native.regroup cimport end_of_tensors
from memory._native.signals cimport call_quietly
from memory._native.tensors cimport (
    import_torch, is_cpu_tensor, is_plain_tensor, storage_address, storage_of, storage_uses,
)

import weakref

from memory._errors import FreedError, InvalidTypeError, InvalidValueError, UnsupportedError
from memory._forks import no_fork

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject*)

cdef extern from "os/numbers.hpp" namespace "dm":
    string format_size(u64)


@cython.no_gc_clear
@cython.freelist(32)
cdef class Handle:
    def __init__(self, *args, **kwargs):
        raise InvalidTypeError(f"{type(self).__name__} comes from memory.alloc(), not from a call")

    @cython.final
    cdef Lease held(self):
        cdef Lease lease = self.lease if self.exports is None else self.exports.lease
        if lease is None:
            raise FreedError(f"this {type(self).__name__} of {self.size} bytes has been freed")
        return lease

    @cython.final
    cdef Lease live(self):
        """The lease, if its bytes may be used."""
        cdef Lease lease = self.held()
        if lease.asleep:
            lease.check_awake()
        return lease

    cdef Exports shared(self):
        cdef Lease lease = self.held()
        cdef Exports exports
        if self.exports is None:
            exports = Exports.__new__(Exports) if lease.exports == NULL else <Exports>lease.exports
            exports.lease, lease.exports = lease, <void*>exports
            self.exports, self.lease = exports, None
        return self.exports

    cdef object make_tensor(self, dtype, tuple dims, u64 offset, u64 nbytes, bint is_workspace):
        """A tensor of `nbytes` at `offset` in the block, all of which has been checked."""
        cdef Lease lease = self.live()
        if lease.stream is not None:
            if is_workspace:
                take_on_current_stream(lease)
            if lease.queued is not None:
                follow_copies(lease, lease.address + offset, nbytes)
        elif lease.queued is not None:
            wait_for_copies(lease, lease.address + offset, nbytes, True)
        if lease.weak_storage is not None:
            lease.note_export()
            return view_of_anchor(self.shared().anchor, dtype, dims, offset)
        if not nbytes:
            return empty_tensor(lease, dtype, dims)
        prepare_export(lease)
        if lease.asleep or (self.lease is not lease and self.held() is not lease):
            # Other threads have run.
            return self.make_tensor(dtype, dims, offset, nbytes, is_workspace)
        return export(lease, dtype, dims, offset, nbytes)

    @property
    def ptr(self):
        """The address of the first byte. It does not keep the memory alive."""
        cdef Lease lease = self.held()
        if not (lease.source.host_visible or lease.source.addressable):
            raise UnsupportedError(f"memory on {lease.source.place} has no address")
        if self.exports is not None and lease.weak_storage is not None:
            return self.exports.anchor.data_ptr() + self.offset
        return lease.address + self.offset

    @property
    def nbytes(self):
        self.held()
        return self.size

    @property
    def place(self):
        return self.held().source.place

    def view(self, offset=0, nbytes=None):
        """A View of a byte range, which keeps the block alive: `block.view(16, 32)`."""
        cdef View view = View.__new__(View)
        cdef u64 start = as_size(offset, "offset")
        view.size = span_of(self.size, start, nbytes, "this handle")
        view.offset = self.offset + start
        self.live()
        view.link(self.shared())
        return view

    def tensor(self, dtype, shape=None, offset=0):
        """A new tensor on these bytes: `block.tensor(torch.float32, (2, 3))`.

        With no shape it is flat and covers the rest. `offset` is in bytes.
        """
        self.live()
        cdef u64 start = as_size(offset, "offset"), each = itemsize_of(dtype), rest
        if shape is None:
            rest = span_of(self.size, start, None, "this handle")
            if rest % each:
                raise InvalidValueError(f"{rest} bytes are not a whole number of {dtype} values")
            shape = (rest // each,)
        dims = as_dims(shape)
        cdef u64 nbytes = span_of(self.size, start, bytes_in(dims, dtype), "this handle")
        start += self.offset
        if start % each:
            raise InvalidValueError(f"offset {start} in the block is not aligned for {dtype}")
        return self.make_tensor(dtype, dims, start, nbytes, False)

    def span(self):
        """The Span with which a back end's own kernel reaches these bytes. It holds the block.

        Launch the kernel on the current stream, which is put behind earlier work on the block.
        """
        with no_fork():
            from memory.services.copying import span_of as describe

        cdef Lease lease = self.live()
        if lease.stream is None:
            wait_on_host(lease, lease.address + self.offset, self.size, True)
        else:
            take_on_current_stream(lease)
            if lease.queued is not None:
                follow_copies(lease, lease.address + self.offset, self.size)
        return describe(operand(self, "the handle"), lease.source.place, self.view())

    def __dlpack__(self, **options):
        cdef Lease lease = self.live()
        cdef u64 start = lease.address + self.offset
        tensor, backend = bytes_for_dlpack(self), lease.source.backend
        copies = copies_ahead(lease, start, self.size, True, None) if lease.queued else None
        with backend.use_device(lease.source.place.index or 0):  # torch exports only from there
            return backend._exports.dlpack(tensor, lease, copies or [], options)

    def __dlpack_device__(self):
        if self.live().source.host_visible:
            return (1, 0)  # pinned too: torch's CPU build rejects the pinned device type
        return bytes_for_dlpack(self).__dlpack_device__()

    def __reduce_ex__(self, protocol):
        raise InvalidTypeError(f"{self!r} cannot be pickled; copy it into a memory.Buffer")

    def __repr__(self):
        try:
            where = f"on {self.place}{', asleep' if self.held().asleep else ''}"
        except FreedError:
            where = "freed"
        size = f"{self.size} bytes" if self.size < 1024 else format_size(self.size).decode()
        return f"<{type(self).__name__} of {size} {where}>"


@cython.final
@cython.no_gc_clear
cdef class View(Handle):
    """A fixed range of a block, held for as long as the View lives.

    Example: `numpy.frombuffer(block.view(), numpy.float32)`.
    """

    cdef void* previous
    cdef void* next

    cdef void link(self, Exports exports) noexcept:
        self.exports, self.next = exports, exports.first_view
        exports.first_view = <void*>self
        if self.next != NULL:
            (<View>self.next).previous = <void*>self

    def __dealloc__(self):
        if self.next != NULL:
            (<View>self.next).previous = self.previous
        if self.previous != NULL:
            (<View>self.previous).next = self.next
        elif self.exports is not None:
            self.exports.first_view = self.next

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        cdef Lease lease = self.live()
        if not lease.source.host_visible:
            raise BufferError(f"the CPU cannot read memory on {self.place}; use memory.copy")
        wait_on_host(lease, lease.address + self.offset, self.size, True)
        lease.note_export()
        PyBuffer_FillInfo(buffer, self, non_null(lease.address + self.offset), self.size, 0, flags)

    @property
    def __cuda_array_interface__(self):
        cdef Lease lease = self.held()
        stream = lease.source.backend._exports.cuda_stream_handle(lease.stream)
        if stream is None:
            raise AttributeError(f"__cuda_array_interface__ is for cuda, not for {self.place}")
        self.live().note_export()
        lease.source.backend._exports.note_unknown_consumer(lease)
        return {
            "version": 3,
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self.ptr if self.size else 0, False),
            "strides": None,
            "stream": stream,
        }


@cython.no_gc_clear
cdef class Allocation(Handle):
    """A block of memory, from `memory.alloc`.

    Example: `with memory.alloc("cpu", 1024) as block: ...`.
    """

    @staticmethod
    def wrap(source, *, on_free=None):
        """A handle on the bytes of a contiguous tensor, a writable buffer or a DLPack exporter.

        It keeps `source` until the last holder has gone and no stream uses the bytes, and then
        calls `on_free()`. No counter or limit sees it. Example: `Allocation.wrap(bytearray(64))`.
        """
        with no_fork():
            from memory.services.wrapping import wrap

        return wrap(source, on_free)

    def free(self):
        """Drop this handle's claim. Views and tensors keep theirs. A repeat is harmless."""
        cdef Lease _last = self.lease if self.exports is None else self.exports.lease
        if _last is not None and _last.source.before_free is not None:
            call_quietly(_last.source.before_free, (self,))
        stop_keeping(self.kept)
        # Whatever the death of these two runs sees this handle already freed.
        cdef Exports _exported = self.exports
        self.lease = None
        self.exports = None

    def on_free(self, callback):
        """Call `callback()` once the block's last holder has gone."""
        if not callable(callback):
            raise InvalidTypeError(f"callback must be callable, got {callback!r}")
        cdef Exports exports = self.shared()
        exports.callbacks = (exports.callbacks or []) + [callback]

    def __enter__(self):
        self.held()
        return self

    def __exit__(self, *exception):
        self.free()

    def _keep_storage(self, tensor):
        """Export views of `tensor`, whose storage from now on holds the lease."""
        cdef Exports exports = self.shared()
        storage = tensor.untyped_storage()
        storage._memory_holder, exports.lease.weak_storage = exports.lease, weakref.ref(storage)
        exports.anchor = tensor
        import_torch()
        exports.anchor_uses = storage_uses(storage_address(tensor))

    cpdef _take_over(self, Allocation other):
        cdef Lease _last = self.lease
        cdef Exports _exported = self.exports
        other.held()
        stop_keeping(self.kept)
        stop_keeping(other.kept)
        self.lease, self.exports, self.size = other.lease, other.exports, other.size
        other.lease = other.exports = None

    def _lease(self):
        return self.held()

    def _exported_end(self):
        """The end of the last byte that a live tensor, view, array or capsule covers."""
        cdef Lease lease = self.held()
        if lease.weak_storage is not None:
            return 0 if self._is_only_holder() else lease.nbytes
        cdef u64 end = end_of_tensors(lease)
        cdef void* view = NULL if lease.exports == NULL else (<Exports>lease.exports).first_view
        while view != NULL:
            end = max(end, (<View>view).offset + (<View>view).size)
            view = (<View>view).next
        return end

    def _size_if_live(self):
        return 0 if self.lease is None and self.exports is None else self.size

    def _check_awake(self):
        self.live()

    cpdef bint _is_only_holder(self) except -1:
        """Whether no view, tensor, array or queued copy holds the block beside this handle."""
        stop_keeping(self.kept)
        cdef Lease lease = self.held()
        cdef bint in_storage = lease.weak_storage is not None
        if self.exports is not None and references(<PyObject*>self.exports) > 1:
            return False
        if in_storage and storage_uses(storage_of(self.exports.anchor)) > self.exports.anchor_uses:
            return False
        # Ours, this variable's, and that of a storage of torch's own.
        return references(<PyObject*>lease) == 2 + in_storage

    def _note_overwritten(self):
        """Tells autograd that tensors which it has saved from this block are no longer good."""
        note_overwritten(self.held(), 0, self.held().nbytes)

    def _set_size(self, nbytes):
        self.size = span_of(self.live().nbytes, 0, nbytes, "this block")


cdef Allocation new_allocation(Source source, stream):
    """An empty handle. The block is put in last, so that nothing can fail with it in hand."""
    cdef Allocation allocation = Allocation.__new__(Allocation)
    allocation.lease = Lease.__new__(Lease)
    allocation.lease.source = source
    allocation.lease.stream = stream
    allocation.lease.last_stream_id = source.stream_id
    return allocation


cpdef Allocation handle_at(u64 address):
    """One more handle on the exported block around this address, or None."""
    cdef Allocation allocation = Allocation.__new__(Allocation)
    allocation.lease = lease_around(address)
    if allocation.lease is None:
        return None
    allocation.size = allocation.lease.nbytes
    return allocation


# The hot calls of the interface, which is otherwise written in Python.


@cython.no_gc_clear
cdef class BufferBase(Allocation):
    def __dealloc__(self):
        stop_keeping(self.kept)

    def alloc(self, shape, dtype=None):
        """A tensor, of bytes by default, at the Buffer's start.

        Growth may drop the contents, unless the Buffer has `max_nbytes`.
        """
        cdef tuple dims = as_dims(shape)
        cdef u64 nbytes = bytes_in(dims, dtype)
        if nbytes > self.live().nbytes:
            self._grow_for_tensor(nbytes, dims, dtype)
            span_of(self.live().nbytes, 0, nbytes, "this Buffer")
        tensor = self.make_tensor(dtype, dims, 0, nbytes, True)
        keep_storage(self, self.held())
        self.size = nbytes
        return tensor


cdef object table = None, place_of = None, CPU = None
cdef dict device_places = {}  # by torch.device


def know_interface(utils, place_of_memory, cpu):
    global table, place_of, CPU
    table, place_of, CPU = utils, place_of_memory, cpu


@cython.embedsignature(True)
@cython.embedsignature.format("clinic")
def empty(place, shape, dtype=None, stream=None):
    """A tensor, of bytes by default, on a new block: `memory.empty("cpu", (8, 8), torch.float16)`.

    The block is for `stream`, and the tensor is safe on the current stream too.
    """
    cdef tuple dims = as_dims(shape)
    cdef u64 nbytes = bytes_in(dims, dtype)
    cdef Allocation block
    if stream is None:
        block = table.alloc(place, nbytes)
    else:
        block = table.alloc(place, nbytes, stream=stream)
    return block.make_tensor(dtype, dims, 0, nbytes, True)


@cython.always_allow_keywords(False)
@cython.embedsignature(True)
@cython.embedsignature.format("clinic")
def device_of(value):
    """`place_of`, but `cpu` for all host memory, and several times as quick. It is for dispatch."""
    if is_plain_tensor(value):
        if not is_cpu_tensor(value):
            found = device_places.get(device := value.device)
            return found or device_places.setdefault(device, CPU.of(device))
        if not cpu_tensors_may_be_on_devices():
            return CPU
    elif isinstance(value, Handle):
        source = (<Handle>value).held().source
        return (<Source>source).place if (<Source>source).stream_ordered else CPU
    place = place_of(value)
    return CPU if place.is_host else place
