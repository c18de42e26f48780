"""Finding the tensors on an extent. torch keeps a count of them, and no list."""

cimport cython
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport uint64_t as u64, uint32_t

from memory._native.checks cimport itemsize_of
from memory._native.extents cimport Extent, new_extent
from memory._native.leases cimport Lease
from memory._native.tensors cimport Tensor, private, storage_of, torch_module

import gc

from memory import _torch_private
from memory._errors import StateError

cdef extern from "cpython/python_state.hpp":
    list frozen_objects "dm::frozen_objects"(object of_type, list unfrozen)

cdef enum:
    FROZEN = 3  # the generation of gc.freeze()


@cython.final
cdef class Found:
    """The tensors on one extent, which the caller has locked."""

    cdef bint has_all_tensors(self) noexcept:
        return len(self.tensors) >= self.count

    cdef bint is_complete(self) noexcept:
        """Whether nothing else uses the storage."""
        return self.has_all_tensors() and not self.storage_is_held

    cdef int add(self, tensor) except -1:
        self.tensors[id(tensor)] = tensor
        base = private.base(tensor)  # which may have had no Python object
        if base is not None and storage_of(base) == <u64>self.extent.aliases.storage:
            self.tensors[id(base)] = base
        return 0


cdef Found known_tensors(Extent extent):
    """Those that it remembers, with no search."""
    cdef Found found = Found.__new__(Found)
    found.extent, found.tensors = extent, {}
    found.count = extent.count_tensors(&found.storage_is_held)
    for tensor in () if extent.members is None else extent.members.tensors():
        if storage_of(tensor) == <u64>extent.aliases.storage:
            found.add(tensor)
    return found


cdef int search(list all_found, Depth depth) except -1:
    """Youngest first, since the whole heap takes some tens of milliseconds."""
    cdef Found found
    cdef dict wanted = {}
    for found in all_found:
        if not found.has_all_tensors():
            wanted[<u64>found.extent.aliases.storage] = found
    cdef list tensors = [], more
    for generation in (0, 1, 2, FROZEN):
        if wanted:
            more = tensors_in(generation)
            take_wanted(wanted, more)
            tensors += more
    if wanted and depth == GRAPHS:
        take_wanted(wanted, saved_for_backward(tensors))
    return 0


cdef list tensors_in(int generation):
    """No other code runs while it holds the rest, since a tuple that is being built must have no
    second reference."""
    if generation != FROZEN:
        objects = gc.get_objects(generation)
        return [each for each in objects if PyObject_TypeCheck(each, <PyTypeObject*>Tensor)]
    return frozen_objects(Tensor, gc.get_objects()) if gc.get_freeze_count() else []


cdef int take_wanted(dict wanted, list tensors) except -1:
    cdef Found found
    for tensor in tensors:
        found = wanted.get(storage := storage_of(tensor))
        if found is not None:
            found.add(tensor)
            if found.has_all_tensors():
                del wanted[storage]
    return 0


cdef list saved_for_backward(list tensors):
    cdef list saved = [], nodes = []
    cdef dict names = {}
    cdef set seen = {None}
    for tensor in tensors:
        if storage_of(tensor) and private.base(tensor) is None:
            nodes.append(tensor.grad_fn)
        elif storage_of(tensor):  # asking a view can raise
            nodes.append(private.base(tensor).grad_fn)
    while nodes:
        node = nodes.pop()
        if node in seen:
            continue
        seen.add(node)
        if type(node) not in names:
            names[type(node)] = [n for n in dir(node) if n.startswith(private.saved_prefix)]
        try:
            nodes += [each for each, _ in node.next_functions]
            for name in names[type(node)]:
                value = getattr(node, name)
                saved += [each.data for each in (value if type(value) is tuple else (value,))]
        except (AttributeError, RuntimeError):  # backward has run, and freed what it saved
            pass
    return [each for each in saved if PyObject_TypeCheck(each, <PyTypeObject*>Tensor)]


cdef tuple byte_range(tensor):
    """In its storage."""
    cdef u64 itemsize = tensor.element_size(), first = tensor.storage_offset(), last = first
    if not tensor.numel():
        return first * itemsize, first * itemsize
    for length, stride in zip(tensor.shape, tensor.stride()):
        last += (length - 1) * stride
    return first * itemsize, (last + 1) * itemsize


# Which of a block's tensors overlap, and so belong in one extent.

@cython.final
cdef class Piece:
    """A range of the block that must lie in one extent: a tensor's, a new export's, or that of a
    whole extent whose users are not all known."""

    def __lt__(self, Piece other):
        return self.start < other.start or (self.start == other.start and self.end > other.end)


cdef Piece new_piece(u64 start, u64 end, dtype, tuple dims):
    cdef Piece piece = Piece.__new__(Piece)
    piece.start, piece.end, piece.itemsize = start, end, itemsize_of(dtype)
    piece.dtype, piece.dims = dtype, dims
    return piece


cdef bint has_fixed_offset(view) except -1:
    """Autograd makes a complex or conjugate view again from its base, by the calls that first made
    it. Those of an earlier view have become one as_strided, which does not follow the base."""
    base = private.base(view)
    if base is None or (view.dtype is base.dtype and not (view.is_conj() or view.is_neg())):
        return False
    with _torch_private.without_modes(), torch_module.no_grad():
        room = torch_module.empty(1 << 40, dtype=base.dtype, device="meta")
        bases = [room.as_strided(base.shape, base.stride(), offset) for offset in (0, 16)]
        first, second = [private.replay_view(view, each) for each in bases]
        return first is not None and first.storage_offset() == second.storage_offset()


cdef list pieces_of(Found found):
    cdef Extent extent = found.extent
    cdef Piece piece
    cdef list pieces = []
    for key, tensor in list(found.tensors.items()):
        if tensor.is_nested:  # whose parts' offsets cannot be changed
            del found.tensors[key]
            continue
        start, end = byte_range(tensor)
        itemsize = tensor.element_size()
        # An empty one keeps an element, to have a storage of its own.
        end = max(end, start + itemsize)
        piece = new_piece(extent.origin + start, extent.origin + end, None, None)
        piece.source, piece.tensor, piece.itemsize = found, tensor, itemsize
        if piece.start < extent.start or piece.end > extent.end:  # as after a failed resize_
            del found.tensors[key]
            continue
        if piece.start % piece.itemsize:  # a view as a wider dtype, aligned in this storage alone
            found.storage_is_held = True
        if has_fixed_offset(tensor):
            found.storage_is_held = piece.is_fixed = True
        pieces.append(piece)
    if not found.is_complete():
        piece = new_piece(extent.start, extent.end, None, None)
        piece.source = found
        pieces.append(piece)
    return pieces


@cython.final
cdef class Group:
    """Pieces that overlap, and the extent that they are to have."""

    cdef bint fits(self, u64 origin) except -1:
        cdef Piece piece
        for piece in self.pieces:
            if (piece.start - origin) % piece.itemsize:
                return False
            if piece.is_fixed and origin != piece.source.extent.origin:
                return False
        return origin <= self.start

    cdef int choose_extent(self, Lease lease, set taken) except -1:
        """An old one if that begins at the right byte, and is not `taken` by another group."""
        cdef Found source
        cdef u64 alignment = max([(<Piece>piece).itemsize for piece in self.pieces])
        cdef u64 origin = self.start - self.start % alignment
        unknown = [source for source in self.sources if not source.is_complete()]
        self.counted = unknown[0] if unknown else None
        for source in unknown[:1] or self.sources:
            if source.extent not in taken and (unknown or source.extent.origin == origin):
                if self.fits(source.extent.origin):
                    taken.add(source.extent)
                    self.extent, self.counted = source.extent, source
                    return 0
        if not self.fits(origin):
            raise StateError(
                f"bytes {self.start} to {self.end} of this block have a view that cannot change "
                "its storage: one whose dtype is not aligned in the block, or a complex view of a "
                "view. Drop it first, or export the widest tensor first and keep it"
            )
        self.extent = new_extent(lease, origin, self.start, self.end)
        if self.counted is not None:
            self.extent.share_version(self.counted.extent)
        self.first_tensor = self.extent.open(None, (0,), origin)
        return 0

    cdef uint32_t version(self, set busy) except? 0:
        """Autograd compares it with the one that a tensor had when it was saved. A lower one could
        hide a write, so if tensors were saved at several versions, the others' backward raises."""
        cdef Found source
        sources = [source for source in self.sources if source in busy] or self.sources
        return max([source.extent.version() for source in sources], default=0)


cdef list groups_of(list pieces):
    cdef list groups = []
    cdef Group group = None
    cdef Piece piece
    for piece in sorted(pieces):
        if group is None or piece.start >= group.end:
            group = Group.__new__(Group)
            group.start, group.pieces = piece.start, []
            groups.append(group)
        group.end = max(group.end, piece.end)
        group.pieces.append(piece)
    for group in groups:
        sources = [piece.source for piece in group.pieces if piece.source is not None]
        group.sources = list(dict.fromkeys(sources))
    return groups
