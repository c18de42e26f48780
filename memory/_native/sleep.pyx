"""The tensors of a sleeping Buffer raise, where they would read or write pages that are gone."""

from cpython.object cimport PyObject
from libc.stdint cimport uint64_t as u64, uint32_t

from memory._native.checks cimport is_running
from memory._native.extents cimport Extent, extents_in, retired_extents
from memory._native.finding cimport Found, OBJECTS, byte_range, known_tensors, search
from memory._native.leases cimport Lease
from memory._native.regroup cimport leave_regrouping, regroup_lock
from memory._native.signals cimport call_quietly
from memory._native.tensors cimport (
    Layout, Tensor, fill_layout, impl_of, loaded_shim, private, storage_of, torch_module,
)

from memory._errors import StateError

sleeping_extents = {}  # their addresses, by those of their storages
cdef dict sleeping_classes = {}  # by the class that a tensor has while it is awake
# What a tensor can still be asked, beside its attributes.
cdef frozenset HARMLESS = frozenset((
    "__get__", "__hash__", "__len__", "dim", "element_size", "is_complex", "is_contiguous",
    "is_floating_point", "numel", "size", "storage_offset", "stride",
))


cdef str asleep_message(Lease lease):
    return (
        f"this memory belongs to a Buffer of {lease.nbytes} bytes on {lease.source.place} that is "
        "asleep; call its wake() first"
    )


cdef Lease sleeping_lease(tensor):
    """Such a tensor cannot be asked for its address."""
    found = sleeping_extents.get(storage_of(tensor)) if sleeping_extents else None
    return None if found is None else (<Extent><PyObject*><u64>found).lease


cdef int set_tensors_asleep(Lease lease, bint asleep) except -1:
    cdef Extent extent
    cdef list locked = [], by_class = []
    cdef bytes message = asleep_message(lease).encode() if asleep else None
    regroup_lock.acquire()
    try:
        for extent in retired_extents(lease) + extents_in(lease, 0, lease.nbytes):
            if not extent.lock():
                continue
            locked.append(extent)
            storage = <u64>extent.aliases.storage
            if (storage in sleeping_extents) == asleep:
                continue
            if asleep:
                sleeping_extents[storage] = <u64><PyObject*>extent
            else:
                del sleeping_extents[storage]
            if not extent.set_storage_asleep(message):
                by_class.append(extent)
        if by_class:
            with private.without_torch_function():
                set_classes(by_class, asleep)
    finally:
        for extent in locked:
            extent.unlock()
        leave_regrouping()
    return 0


cdef int set_classes(list extents, bint asleep) except -1:
    """Where the storage cannot raise, its tensors get a class that does. What autograd has saved is
    out of that class's reach, so the version changes too, for as long as it sleeps."""
    cdef Found found
    cdef list all_found = [known_tensors(extent) for extent in extents]
    search(all_found, OBJECTS)
    for found in all_found:
        found.extent.set_version(found.extent.version() ^ <uint32_t>1 << 31)
        for tensor in found.tensors.values():
            cls = type(tensor)
            if asleep:
                tensor.__class__ = sleeping_class(cls)
            elif sleeping_classes.get(cls.__base__) is cls:
                tensor.__class__ = cls.__base__
    return 0


cdef object sleeping_class(cls):
    if cls not in sleeping_classes:
        members = {"__slots__": (), "__torch_function__": classmethod(refuse_while_asleep)}
        sleeping_classes[cls] = type(cls)(f"Sleeping{cls.__name__}", (cls,), members)
    return sleeping_classes[cls]


def refuse_while_asleep(cls, function, types, args=(), options=None):
    if getattr(function, "__name__", None) in HARMLESS:
        with private.without_torch_function():
            result = function(*args, **(options or {}))
        if not isinstance(result, Tensor) or sleeping_lease(result) is None:
            return result
    raise StateError("this tensor belongs to a Buffer that is asleep; call its wake() first")


cdef void before_refused_move() noexcept nogil:
    if is_running():
        with gil:
            call_quietly(restore_shapes, ())


def restore_shapes():
    """Of the sleeping tensors that a `resize_` has left longer than their storage. That of an
    extent's last export is known. Any other becomes flat, and ends with its storage."""
    cdef Extent extent
    cdef Found found
    cdef Layout layout
    extents = [<object><PyObject*><u64>each for each in sleeping_extents.values()]
    cdef list all_found = [known_tensors(extent) for extent in extents if extent.lock()]
    try:
        with private.without_torch_function():
            search(all_found, OBJECTS)
            for found in all_found:
                extent = found.extent
                for tensor in found.tensors.values():
                    start, end = [extent.origin + each for each in byte_range(tensor)]
                    if end <= extent.end or end == start:
                        continue
                    dims = (max(extent.end - start, 0) // tensor.element_size(),)
                    if (start, tensor.dtype) == (extent.offset, extent.dtype or torch_module.uint8):
                        dims = extent.dims
                    fill_layout(&layout, None, dims, 0)
                    loaded_shim.reshape(impl_of(tensor), &layout)
    finally:
        for found in all_found:
            found.extent.unlock()
