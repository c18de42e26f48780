"""Extents with no shim: through torch's Python interface, and a few fields that it lacks."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t as u64, uint32_t

from memory._native.checks cimport itemsize_of
from memory._native.extents cimport (
    Extent, enlist, has_extents, new_extent, start_watching, stop_watching,
)
from memory._native.leases cimport Lease
from memory._native.operands cimport memory_at
from memory._native.regroup cimport leave_regrouping, regroup_lock
from memory._native.tensors cimport (
    impl_of, import_torch, increment_version, private, storage_address, storage_of, storage_uses,
    torch_module,
)

import weakref

from memory import _torch_private
from memory._errors import UnsupportedError

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject*)

cdef extern from "<malloc.h>":
    size_t malloc_usable_size(void*)


@cython.final
cdef class Fields:
    """Where those fields lie in torch's C++ objects, in bytes. Each is found by comparing samples,
    and has to be the only candidate."""

    cdef size_t nbytes, resizable, allocator  # of a storage; no allocator if it always has one
    cdef size_t storage, version  # of a tensor
    cdef u64 cpu_allocator

    def __cinit__(self):
        torch = import_torch()
        with _torch_private.without_modes(), torch.inference_mode(False):
            own, fixed = [torch.empty(4321, dtype=torch.uint8, device="cpu") for _ in range(2)]
            fixed.numpy()  # which ends its resizing
            borrowed = torch.frombuffer(bytearray(4321), dtype=torch.uint8)
            alias, stranger = own.detach(), own.data
        self.find_in_storages(*[
            bytes_of(storage_address(each)) for each in (own, fixed, borrowed)
        ])
        self.find_in_tensors(storage_address(own), *[
            bytes_of(<u64>impl_of(each)).cast("Q") for each in (own, alias, stranger)
        ])

    def find_in_storages(self, own, fixed, borrowed):
        words, borrowed_words = own.cast("Q"), borrowed.cast("Q")
        self.nbytes = 8 * only_one([i for i, word in enumerate(words) if word == 4321])
        near = range(self.nbytes + 8, self.nbytes + 12)
        self.resizable = only_one([i for i in near if (own[i], fixed[i], borrowed[i]) == (1, 0, 0)])
        near = range(self.resizable // 8 + 1, self.resizable // 8 + 4)
        lacking = [i for i in near if words[i] == fixed.cast("Q")[i] != borrowed_words[i] == 0]
        if lacking:
            self.allocator = 8 * only_one(lacking)
            self.cpu_allocator = words[lacking[0]]

    def find_in_tensors(self, storage, own, alias, stranger):
        self.storage = 8 * only_one([i for i, word in enumerate(own) if word == storage])
        near = range(self.storage // 8, self.storage // 8 + 5)
        self.version = 8 * only_one([i for i in near if 0 != own[i] == alias[i] != stranger[i]])


cdef object bytes_of(u64 address):
    return memoryview(memory_at(address, malloc_usable_size(<void*>address) // 8 * 8).tobytes())


cdef size_t only_one(list candidates) except? 0:
    if len(candidates) != 1:
        raise UnsupportedError(
            f"with torch {torch_module.__version__}, a tensor on one of our blocks needs the "
            "tensor shim; see what `device-memory build-shim` says"
        )
    return candidates[0]


cdef Fields found_fields = None


cdef Fields fields():
    global found_fields
    if found_fields is None:
        found_fields = Fields()
    return found_fields


cdef inline u64* word_at(void* object_, size_t field) noexcept:
    return <u64*>(<char*>object_ + field)


cdef int make_resizable(tensor) except -1:
    """torch changes a tensor's shape before it finds that the storage cannot grow."""
    cdef Fields at = fields()
    cdef void* storage = <void*><u64>storage_address(tensor)
    if at.allocator and not word_at(storage, at.allocator)[0]:
        if tensor.is_cpu:
            word_at(storage, at.allocator)[0] = at.cpu_allocator
        else:
            sample = tensor.new_empty(0)
            word_at(storage, at.allocator)[0] = word_at(<void*>storage_of(sample), at.allocator)[0]
    if not at.allocator or word_at(storage, at.allocator)[0]:
        (<char*>storage)[at.resizable] = 1
    return 0


cdef int fix_size(tensor) except -1:
    (<char*>storage_of(tensor))[fields().resizable] = 0
    return 0


cdef object resizable_bytes(exporter, u64 offset, u64 nbytes):
    flat = torch_module.frombuffer(exporter, dtype=torch_module.uint8, count=nbytes, offset=offset)
    make_resizable(flat)
    return flat


cdef object device_bytes(Lease lease, u64 offset, u64 nbytes, holder):
    """A flat tensor from the back end, whose storage keeps `holder`."""
    cdef u64 start = lease.address - lease.owner.address + offset
    index = lease.source.place.index or 0
    flat = lease.source.backend.tensor(index, lease.owner.handle, start, nbytes)
    flat.untyped_storage()._memory_holder = holder
    return flat


@cython.final
@cython.no_gc
cdef class PlainExtent(Extent):
    def __getbuffer__(self, Py_buffer* buffer, int flags):
        PyBuffer_FillInfo(buffer, self, <void*>self.lease.address, self.end, 0, flags)

    cdef object open(self, dtype, tuple dims, u64 offset):
        cdef u64 nbytes = self.end - self.origin
        with torch_module.inference_mode(False):
            if self.lease.source.host_visible:
                flat = resizable_bytes(self, self.origin, nbytes)
            else:
                flat = device_bytes(self.lease, self.origin, nbytes, self)
                make_resizable(flat)
                start_watching(self)
            if self.anchor is None:
                self.anchor = flat.new_empty(0)
        self.take_storage(flat)
        return self.tensor(dtype, dims, offset)

    cdef object take_storage(self, flat):
        storage = flat.untyped_storage()
        self.weak_storage, self.address = weakref.ref(storage), storage.data_ptr()
        self.aliases.storage = <void*>storage_of(flat)
        return storage

    cdef bint lock(self) except -1:
        storage = None if self.weak_storage is None else self.weak_storage()
        if storage is None or storage.data_ptr() != self.address:
            return False
        if self.anchor is None:  # it was opened for its storage alone
            with torch_module.inference_mode(False):
                self.anchor = torch_module.empty(0, dtype=torch_module.uint8, device="cpu")
        self.storage = storage
        self.locks += 1
        return True

    cdef int unlock(self) except -1:
        self.locks -= 1
        if not self.locks:
            self.storage = None
        return 0

    cdef int let_go(self) except -1:
        if self.next != NULL:
            stop_watching(self)
            if self.weak_storage() is not None:
                del self.weak_storage()._memory_holder
        return 0

    cdef object tensor(self, dtype, tuple dims, u64 offset):
        start = (offset - self.origin) // itemsize_of(dtype)
        with torch_module.inference_mode(False):
            made = self.anchor.new_empty(0, dtype=dtype or torch_module.uint8)
            made.set_(self.weak_storage(), start, dims, contiguous_strides(dims))
            tensor = self.anchor.detach()
            tensor.data = made  # which keeps the version counter, and does not bump it
        return tensor

    cdef int set_end(self, u64 end) except -1:
        self.end = end
        word_at(self.aliases.storage, fields().nbytes)[0] = end - self.origin
        return 0

    cdef bint is_resizable(self) except -1:
        return self.storage.resizable()

    cdef int fix_size(self) except -1:
        (<char*>self.aliases.storage)[fields().resizable] = 0
        return 0

    cdef Py_ssize_t count_tensors(self, bint* storage_is_held) except -1:
        cdef Py_ssize_t tensors = <Py_ssize_t>storage_uses(<u64>self.aliases.storage) - 1
        # torch has one reference for as long as there are tensors, and the lock has one.
        storage_is_held[0] = references(<PyObject*>self.storage) > 1 + (tensors > 0)
        return tensors

    cdef bint has_tensor(self, void* tensor) except -1:
        return word_at(tensor, fields().storage)[0] == <u64>self.aliases.storage

    cdef object prepare_move(self, tensor, int64_t offset):
        with torch_module.inference_mode(tensor.is_inference()):
            twin = tensor.data
            twin.set_(self.storage, offset, tensor.shape, tensor.stride())
        with torch_module.inference_mode(False):
            return twin, self.anchor.detach()

    cdef int move(self, tensor, Extent old, prepared) except -1:
        twin, donor = prepared
        cdef size_t field = fields().version
        cdef u64* counter = word_at(impl_of(tensor), field)
        cdef u64* donors = word_at(impl_of(donor), field)
        tensor.data = twin
        if counter[0] == word_at(impl_of((<PlainExtent>old).anchor), field)[0]:
            counter[0], donors[0] = donors[0], counter[0]  # so each reference stays counted
        return 0

    cdef bint set_storage_asleep(self, bytes message) except -1:
        return False

    cdef uint32_t version(self) except? 0:
        return private.version(self.anchor)

    cdef int set_version(self, uint32_t version) except -1:
        private.set_versions((self.anchor,), (version,))
        return 0

    cdef int bump_version(self) except -1:
        if self.anchor is not None:  # or else it has had no tensor of ours
            increment_version((self.anchor,))
        return 0

    cdef int share_version(self, Extent other) except -1:
        self.anchor = (<PlainExtent>other).anchor
        return 0


cdef object first_plain_storage(Lease lease, u64 start, u64 end):
    """Of a host block, or None if that has extents. It is a loader's path for each tensor, so it
    makes nothing but the storage."""
    cdef PlainExtent extent
    regroup_lock.acquire()
    try:
        if has_extents(lease):
            return None
        lease.plain = True
        extent = new_extent(lease, start, start, end)
        enlist(extent)
        return extent.take_storage(resizable_bytes(extent, start, end - start))
    finally:
        leave_regrouping()


cdef list contiguous_strides(tuple dims):
    strides, step = [], 1
    for length in reversed(dims):
        strides.append(step)
        step *= length or 1
    return strides[::-1]
