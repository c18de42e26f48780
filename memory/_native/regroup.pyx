"""Joining extents when a new export overlaps several, and splitting one when the export that held
it together has gone.

Live tensors are put on another storage and version counter for that. They keep their addresses.
A tensor that cannot be found stays where it is: its extent is then never split, and if that loses
its counter in a join, a backward pass through the tensor raises.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t as u64

from memory._native.checks cimport exiting
from memory._native.extents cimport (
    Extent, enlist, extents_in, join, open_extent, retire, retired_extents, stop_keeping, unlist,
)
from memory._native.finding cimport (
    Found, GRAPHS, Group, OBJECTS, Piece, groups_of, known_tensors, new_piece, pieces_of, search,
)
from memory._native.leases cimport Lease
from memory._native.operands cimport locate
from memory._native.signals cimport call_quietly
from memory._native.tensors cimport Tensor, impl_of, private, storage_of

import os
import threading
import weakref

from memory import _patches

cdef extern from "Python.h":
    int PyGC_Disable()
    int PyGC_Enable()

cdef extern from "cpython/python_state.hpp":
    void wait_for_running_operators "dm::wait_for_running_operators"()

cdef enum:
    FEW_MEMBERS = 32

# Regrouping and PlainExtents can let other threads run, so they take this lock.
regroup_lock = threading.RLock()
regrouping = 0
cdef list unsettled = []  # the extents that have lost a member meanwhile


def _reset_regrouping():
    global regroup_lock, regrouping
    regroup_lock, regrouping = threading.RLock(), 0


os.register_at_fork(after_in_child=_reset_regrouping)


class Member(weakref.ref):
    __slots__ = ("extent", "impl", "key")  # the first is borrowed, and 0 once it is cleared


@cython.final
@cython.no_gc
cdef class Members:
    """The tensors that an extent remembers, to spare a search and to notice when they go."""

    cdef list tensors(self):
        return [tensor for member in list(self.known.values()) if (tensor := member()) is not None]

    cdef object add(self, tensor):
        member = self.known[id(tensor)] = Member(tensor, member_died)
        member.extent, member.impl, member.key = self.extent, <u64>impl_of(tensor), id(tensor)
        return member

    cdef int note_export(self, tensor, bint spans, bint grew) except -1:
        if spans:
            self.widest = self.add(tensor)
        elif grew or self.widest is None:
            self.widest = None
            self.add(tensor)
        return 0

    cdef bint is_worth_a_look(self, member) except -1:
        """After its death. Many members are not all gone through for each that dies."""
        cdef bint was_widest = member is self.widest
        self.known.pop(member.key, None)
        if was_widest:
            self.widest = None
        if not self.mixed or self.widest is not None:
            return False
        self.deaths += 1
        if self.deaths <= self.patience:
            return False
        return was_widest or len(self.known) <= max(FEW_MEMBERS, 2 * self.deaths)

    cdef void clear(self) noexcept:
        for member in self.known.values():
            member.extent = 0
        self.known, self.widest, self.mixed = {}, None, False


def member_died(member):
    """Its c10::TensorImpl is still there."""
    if not member.extent or exiting():
        return
    cdef Extent extent = <Extent><PyObject*><u64>member.extent
    member.extent = 0
    if not extent.members.is_worth_a_look(member):
        return
    if regrouping or not regroup_lock.acquire(False):
        unsettled.append(extent)
        return
    try:
        call_quietly(settle, (extent, member.impl))
    finally:
        leave_regrouping()


def settle(Extent extent, u64 dying=0):
    if extent.listed and not extent.lease.asleep:
        regroup(extent.lease, [extent], None, <void*>dying)


cdef int leave_regrouping() except -1:
    try:
        while unsettled and not regrouping:
            settle(unsettled.pop())
    finally:
        regroup_lock.release()
    return 0


cdef object export_by_regrouping(Lease lease, dtype, tuple dims, u64 start, u64 end):
    regroup_lock.acquire()
    try:
        while True:
            found = extents_in(lease, start, end)
            if not found:
                return open_extent(lease, dtype, dims, start, end)
            if len(found) == 1:
                tensor = join(found[0], dtype, dims, start, end)
                if tensor is not None:
                    return tensor
            tensor = regroup(lease, found, new_piece(start, end, dtype, dims), NULL)
            if tensor is not None:
                return tensor
    finally:
        leave_regrouping()


cdef bint trims_before_saving = False


cdef int trim_before_saving() except -1:
    """Exports that all begin at one byte are not followed, since a Buffer makes those in a hot
    loop. So their storage can be longer than those that are left, until it is about to be saved."""
    global trims_before_saving
    if not trims_before_saving:
        trims_before_saving = True
        _patches.REDUCE_TENSOR.apply(trim_first)
        _patches.DEEPCOPY_TENSOR.apply(trim_first)
    return 0


def trim_first(original, tensor, /, *args, **options):
    trim(tensor)
    return original(tensor, *args, **options)


def trim(tensor):
    cdef u64 storage = storage_of(tensor)
    cdef Lease lease = None
    with private.without_torch_function():
        if storage and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            lease = locate(tensor)
        if lease is None or lease.asleep or not tensor.numel():
            return
        start = tensor.data_ptr() - lease.address if lease.source.addressable else None
    cdef Extent extent
    for extent in extents_in(lease, start or 0, lease.nbytes if start is None else start + 1):
        if <u64>extent.aliases.storage == storage:
            trim_extent(extent)


cdef int trim_extent(Extent extent) except -1:
    if extent.uneven and (extent.members is None or extent.members.widest is None):
        regroup_lock.acquire()
        try:
            settle(extent)
        finally:
            leave_regrouping()
    return 0


cdef u64 end_of_tensors(Lease lease) except? 0:
    """The end of the last byte that one of a block's tensors can reach."""
    cdef Extent extent
    cdef u64 end = 0
    stop_keeping(lease.only_extent)
    for extent in extents_in(lease, 0, lease.nbytes)[-1:]:
        trim_extent(extent)
    for extent in retired_extents(lease) + extents_in(lease, 0, lease.nbytes):
        if extent.end > end and extent.lock():
            end = extent.end
            extent.unlock()
    return end


cdef bint is_busy(Found found) except -1:
    """Whether autograd or a running operator may have one of its tensors."""
    views = [base for each in found.tensors.values() if (base := private.base(each)) is not None]
    uses = sum([private.tensor_uses(each) for each in found.tensors.values()])
    if uses > len(found.tensors) + len(views) or not found.has_all_tensors():
        return True
    return any([base.requires_grad for base in views])  # such a view notes the version too


cdef object regroup(Lease lease, list extents, Piece wanted, void* dying):
    """Makes the extents fit their tensors, and gives the export that is `wanted`, if any. None if
    some of them have gone, so that the caller has to look again. It needs the lock."""
    global regrouping
    cdef Extent extent
    cdef list locked = []
    cdef bint collects = PyGC_Disable()
    regrouping += 1
    try:
        for extent in extents:
            stop_keeping(<void*>extent)
            if extent.lock():
                locked.append(extent)
            else:
                unlist(extent)
                extent.let_go()
        if len(locked) < len(extents):
            return None
        with private.without_torch_function():
            sources = find_sources(extents, wanted is not None, dying)
            groups = rearrange(lease, sources, wanted, locked)
        return remember(groups, sources, wanted)
    finally:
        regrouping -= 1
        if collects:
            PyGC_Enable()
        for extent in locked:
            extent.unlock()


cdef list find_sources(list extents, bint joining, void* dying):
    cdef Found found
    cdef list sources = [known_tensors(extent) for extent in extents]
    for found in sources:
        found.count -= dying != NULL and found.extent.has_tensor(dying)
    if joining:
        search(sources, GRAPHS if len(sources) > 1 else OBJECTS)
    elif not (<Found>sources[0]).storage_is_held:  # or else it stays as it is in any case
        search(sources, OBJECTS)
    return sources


cdef list rearrange(Lease lease, list sources, Piece wanted, list locked):
    """Gives the groups. New extents are added to `locked`."""
    cdef Found source
    cdef Group group
    cdef Piece piece
    cdef list pieces = [] if wanted is None else [wanted]
    for source in sources:
        pieces += pieces_of(source)
    cdef set taken = set(), busy = {source for source in sources if is_busy(source)}
    cdef list groups = groups_of(pieces), moves = []
    versions = [group.version(busy) for group in groups]

    # All that can fail, or let other threads run, comes first.
    for group in groups:
        group.choose_extent(lease, taken)
        if group.first_tensor is not None and group.extent.lock():
            locked.append(group.extent)
        if group.end > group.extent.end:
            group.extent.set_end(group.end)
        for piece in group.pieces:
            if piece.tensor is not None and piece.source.extent is not group.extent:
                offset = (piece.start - group.extent.origin) // piece.itemsize
                moves.append((group, piece, group.extent.prepare_move(piece.tensor, offset)))

    if moves:  # also if none was busy, since another thread may have begun an operator since
        wait_for_running_operators()
    for group, piece, prepared in moves:
        group.extent.move(piece.tensor, piece.source.extent, prepared)
    for source in sources:
        unlist(source.extent)
    for group, version in zip(groups, versions):
        for source in group.sources:
            if not source.extent.is_resizable():  # an array points at its bytes
                group.extent.fix_size()
            if source is not group.counted and not source.has_all_tensors():
                source.extent.bump_version()
        group.extent.start = group.start
        group.extent.set_end(group.end)
        group.extent.set_version(version)
        enlist(group.extent)
    for source in sources:
        if not source.extent.listed:
            retire(source.extent)
    return groups


cdef object remember(list groups, list sources, Piece wanted):
    """Makes the export that is wanted, and has the extents follow their tensors."""
    cdef Group group
    cdef Piece piece
    cdef Extent extent
    cdef Members members
    cdef Found source
    cdef Py_ssize_t patience = 0
    cdef bint follows = wanted is not None
    for source in sources:
        if source.extent.members is not None:
            follows = True
            if not source.is_complete() and wanted is None:
                patience = min(2 * source.extent.members.patience + 1, 1 << 30)
    for group in groups:
        extent = group.extent
        if wanted in group.pieces:
            extent.dtype, extent.dims, extent.offset = wanted.dtype, wanted.dims, wanted.start
            wanted.tensor = extent.tensor(wanted.dtype, wanted.dims, wanted.start)
        elif extent.dims is None and (<Piece>group.pieces[0]).tensor is not None:
            piece = group.pieces[0]
            extent.dtype, extent.dims = piece.tensor.dtype, tuple(piece.tensor.shape)
            extent.offset = piece.start
        extent.uneven = len({(piece.start, piece.end) for piece in group.pieces}) > 1 or any(
            [not source.is_complete() and source.extent.uneven for source in group.sources]
        )
        if extent.uneven:
            trim_before_saving()
        if not follows:
            continue
        if extent.members is not None:
            extent.members.clear()
        members = extent.members = Members.__new__(Members)
        members.extent, members.known, members.patience = <u64><PyObject*>extent, {}, patience
        for piece in group.pieces:
            members.mixed |= piece.start != group.start or (piece.tensor is None and extent.uneven)
            if piece.tensor is not None:
                member = members.add(piece.tensor)
                if members.widest is None and (piece.start, piece.end) == (group.start, group.end):
                    members.widest = member
    return None if wanted is None else wanted.tensor
