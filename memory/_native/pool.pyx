"""Pools, and the blocks that they lease."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint32_t as u32, uint64_t as u64

from memory._native.cpp cimport pool as core, hooks, record
from memory._native.checks cimport decode, exiting
from memory._native.exports cimport TorchAllocation, device_allocator
from memory._native.handles cimport Allocation, new_allocation
from memory._native.leases cimport Lease, Source
from memory._native.ledger cimport Ledger, block_of
from memory._native.pages cimport BackendPages, Pages, raise_if_set
from memory._native.signals cimport call_quietly, hand_over
from memory._native.tensors cimport NO_STREAM, TensorApi, shim, shim_failure

import os

cdef extern from "cpython/interpreter.hpp":
    bint DM_KNOWN_PYTHON
    void dm_watch_code_objects()


@cython.final
@cython.no_gc
cdef class DeferredBlock:
    """A dropped block, which stays out of use until this object dies."""

    cdef core.Block* block
    cdef Pool pool
    cdef object owner
    cdef u64 exported_bytes

    def __dealloc__(self):
        self.pool.exports_waiting -= self.exported_bytes
        if not self.pool.exports_waiting:
            self.pool.largest_waiting = 0
        if exiting():
            Py_INCREF(self.owner)
            Py_INCREF(self.pool)
        else:
            core.free_block(self.block)


@cython.final
@cython.no_gc
cdef class Fence:
    """When it dies, the pool's stream has passed what was free when it was made."""

    cdef Pool pool
    cdef u32 number
    cdef u64 then_purge

    def __dealloc__(self):
        core.pass_fence(self.pool.c[0], self.number)
        if self.then_purge and not exiting():
            self.pool.purge(self.then_purge)


@cython.final
@cython.no_gc
cdef class Pool(Source):
    """The blocks of one place and stream. Its `take` methods give None when there is no room.

    `pages` is where its memory comes from; with none it only counts what it adopts. `reuse` says
    when a dropped block may be used again: see backends/reuse.py. It holds no stream, so that a
    stream can be dropped.
    """

    def __init__(
        self, Ledger ledger not None, place, backend, Pages pages, reuse, *, bint caches=False,
        u64 label=0, stream_id=None, bint debug=False,
    ):
        Source.__init__(self, place, backend)
        self.ledger, self.pages, self.reuse = ledger, pages, reuse
        if stream_id is not None and self.has_shim_tensors:
            self.stream_id = stream_id
        self.waits_for_own_stream = reuse.waits_for_own_stream
        self.waits_after_export = reuse.waits_after_export
        self.keeps_stream = reuse.keeps_stream
        cdef core.PageSource* source = <core.PageSource*>NULL if pages is None else pages.c
        self.c = core.open_pool(ledger.c[0], source, caches, label, backend.alignment, debug)
        self.debug = debug
        if debug:
            begin_stack_use()
        if isinstance(pages, BackendPages):
            (<BackendPages>pages).pool = <PyObject*>self

    def __dealloc__(self):
        if self.debug:
            record.end_stack_use()
        if isinstance(self.pages, BackendPages):
            (<BackendPages>self.pages).pool = <PyObject*>None
        if self.c != NULL and (exiting() or not core.destroy_pool(self.c)):
            Py_INCREF(self.ledger)  # other threads may still be at work in it
            Py_INCREF(self.pages)

    @property
    def is_native(self):
        """Whether it grows and shrinks with no Python, as the hooks and the purger need."""
        return self.pages is not None and self.pages.grows_unasked

    @property
    def is_fenced(self):
        """Whether it gives pages back only behind a `fence`."""
        return self.pages is not None and self.pages.c.is_fenced

    @property
    def has_pages(self):
        return self.pages is not None and self.pages.c.page_size != 0

    cdef Allocation lease_out(self, Allocation allocation, core.Block* block, u64 nbytes):
        if block == NULL:
            return None
        cdef Lease lease = allocation.lease if allocation.exports is None else allocation.held()
        lease.block = block
        lease.address = core.user_address(block)
        lease.nbytes = allocation.size = nbytes
        if block.owner != NULL:
            lease.owner = <object>block.owner
        self.own_leases += not lease.borrowed
        return allocation

    cpdef Allocation take(self, u64 nbytes, stream):
        """A block from the cache, or from the page source if that needs no Python."""
        cdef Allocation allocation = new_allocation(self, stream)
        if nbytes == 0:
            return allocation
        if self.draws_on_torch:
            return self.take_from_torch(allocation, nbytes, False)
        if self.c.abandoned:
            return None
        cdef core.Block* block = core.allocate(self.c[0], nbytes, core.Reach.Cache)
        if block == NULL and self.pages.grows_unasked:
            with nogil:
                block = core.allocate(self.c[0], nbytes, core.Reach.Source)
        return self.lease_out(allocation, block, nbytes)

    def take_or_grow(self, u64 nbytes, stream):
        """A block from the cache or the page source, whose errors it raises."""
        cdef Allocation allocation = new_allocation(self, stream)
        if self.draws_on_torch:
            return self.take_from_torch(allocation, nbytes, True)
        cdef core.Block* block = core.allocate(self.c[0], nbytes, core.Reach.Source)
        if block == NULL:
            raise_if_set()
        return self.lease_out(allocation, block, nbytes)

    def draw_on_torch(self):
        """Take blocks from torch's allocator, through the shim."""
        self.draws_on_torch = device_allocator(self) != NULL

    cdef Allocation take_from_torch(self, Allocation allocation, u64 nbytes, bint raises):
        if not core.is_admitted(self.c[0], nbytes, NULL):
            return None
        cdef TorchAllocation owner = TorchAllocation.__new__(TorchAllocation)
        cdef TensorApi* api = shim()
        hooks.begin_own_allocation()
        with nogil:  # torch may wait for the device
            owner.allocation = api.allocate(
                self.allocator, self.device, self.stream_id, nbytes, &owner.address
            )
        hooks.end_own_allocation()
        if owner.allocation == NULL:
            if raises:
                raise shim_failure()
            return None
        owner.source, owner.nbytes = self, nbytes
        allocation.lease.owner, allocation.lease.torch_orders = owner, True
        untrack(self.ledger.c, self.device.index, owner.address)  # install() may have seen it
        cdef core.Block* block = core.adopt(self.c[0], owner.address, nbytes, nbytes)
        return self.lease_out(allocation, block, nbytes)

    def take_from_other(self, Pool other not None, u64 nbytes, stream):
        """A block from a free segment of another stream's pool, which is behind a passed fence."""
        cdef Allocation allocation = new_allocation(self, stream)
        cdef core.Block* block = core.allocate_from_other_pool(self.c[0], other.c[0], nbytes)
        return self.lease_out(allocation, block, nbytes)

    def take_gap(self, u64 nbytes, stream, bint borrowed):
        """Any cached block that fits. If `borrowed`, `stream` must wait for the pool's own."""
        cdef Allocation allocation = new_allocation(self, stream)
        if borrowed:
            allocation.lease.borrowed, allocation.lease.streams = True, [stream]
            allocation.lease.last_stream_id = NO_STREAM
        cdef core.Block* block = core.allocate(self.c[0], nbytes, core.Reach.Gaps)
        if block == NULL:
            raise_if_set()
        return self.lease_out(allocation, block, nbytes)

    def adopt(self, owner, u64 address, u64 nbytes, stream):
        """Count memory that `owner` keeps, and hand it out."""
        cdef Allocation allocation = new_allocation(self, stream)
        allocation.lease.owner, allocation.lease.address = owner, address
        if nbytes == 0:
            return allocation
        return self.lease_out(allocation, core.adopt(self.c[0], address, nbytes, nbytes), nbytes)

    def untrack(self, u64 address):
        """Stop counting a storage as an ordinary tensor, since it is about to be adopted."""
        untrack(self.ledger.c, self.device.index, address)

    def growing_pool(self, Lease lease):
        return self

    def resize(self, Allocation handle not None, u64 nbytes):
        """Resize a handle's block without a copy, if nothing else holds it. It may move.

        The interpreter lock is kept, so that no other thread can export it meanwhile.
        """
        cdef Allocation grown = new_allocation(self, None)
        if not handle._is_only_holder():
            return False
        cdef Lease old = handle.held()
        if old.source is not self or old.block == NULL or old.borrowed:
            return False
        if old.exported and self.waits_after_export:
            return False
        grown.lease.stream, grown.lease.streams = old.stream, old.streams
        grown.lease.last_stream = old.last_stream
        grown.lease.last_stream_id = old.last_stream_id
        if self.lease_out(grown, core.resize(<core.Block*>old.block, nbytes), nbytes) is None:
            return False
        old.block = NULL
        self.own_leases -= 1
        handle._take_over(grown)
        return True

    def shrink(self, Allocation handle not None, u64 nbytes):
        """Cut a block's end off where it lies, whoever holds it. False if this pool cannot."""
        cdef Lease lease = handle.held()
        if lease.source is not self or lease.block == NULL or lease.borrowed or self.c.abandoned:
            return False
        if not 0 < nbytes < lease.nbytes or (lease.exported and self.waits_after_export):
            return False
        if self.c.closed or core.resize(<core.Block*>lease.block, nbytes) == NULL:
            return False
        lease.nbytes = nbytes
        return True

    def set_counted(self, Allocation handle not None, bint counted):
        """Take a block out of `allocated` while its successor is made, or put it back."""
        cdef core.Block* block = block_of(handle)
        if block != NULL and counted:
            core.make_live_again(block)
        elif block != NULL:
            core.make_pending(block)

    def admits(self, u64 nbytes, Allocation replaced=None):
        return core.is_admitted(self.c[0], nbytes, block_of(replaced))

    cpdef tuple refuse(self, u64 nbytes, device_free, Allocation replaced=None, bint final=True):
        """Give a failure's cause and message. It is counted only if it is final."""
        cdef u64 known = core.UNLIMITED if device_free is None else device_free
        cdef core.Refused what = core.Refused.OwnCall if final else core.Refused.NotYet
        core.refuse(self.c[0], nbytes, known, block_of(replaced), what)
        cdef core.Refusal* refusal = &core.last_refusal()
        return decode(refusal.cause), decode(refusal.message)

    def surplus(self, u64 nbytes):
        """The bytes of the place's cache that should go before it grows by `nbytes`."""
        return core.surplus_before_growth(self.c[0], nbytes)

    def purge(self, nbytes=None, bint safe_only=False):
        """Give cached memory back, all by default, and say how much.

        With `safe_only`, just the segments behind a passed fence.
        """
        cdef u64 want = core.UNLIMITED if nbytes is None else nbytes, done
        if isinstance(self.pages, BackendPages):
            self.pages.c.keeps_pages.store(False)  # a back end that has failed is asked again
            return core.release_cached(self.c[0], want, safe_only)
        with nogil:
            done = core.release_cached(self.c[0], want, safe_only)
        return done

    def fence(self, u64 then_purge=0):
        """A Fence, or None if nothing free waits for one. Hold it behind the pool's stream."""
        cdef u32 number = core.begin_fence(self.c[0])
        return self.new_fence(number, then_purge) if number else None

    def last_fence(self):
        """For a closed pool, whose blocks come back only once its stream has passed them."""
        return self.new_fence(<u32>-1, core.UNLIMITED)

    cdef object new_fence(self, u32 number, u64 then_purge):
        cdef Fence fence = Fence.__new__(Fence)
        fence.pool, fence.number, fence.then_purge = self, number, then_purge
        return fence

    def start_purger(self, idle_seconds, root=""):
        """Have the process's one purger watch this pool. `root` is where /proc and /sys are."""
        cdef double seconds = -1 if idle_seconds is None else idle_seconds
        core.purger.watch(self.c[0], seconds, os.fsencode(root))

    def close(self):
        """Give the cache back, and keep none from now on."""
        core.close_pool(self.c[0])

    def abandon(self):
        """In a forked child, for memory that is shared with the parent: never touch it again."""
        self.c.abandoned = True

    cdef void take_back(self, Lease lease) noexcept:
        cdef core.Block* block = <core.Block*>lease.block
        if self.c.abandoned:
            core.make_pending(block)
            return
        cdef bint exported = lease.exported and self.waits_after_export
        cdef DeferredBlock deferred
        self.own_leases -= not lease.borrowed
        if self.keeps_stream and not (self.own_leases or lease.borrowed):
            call_quietly(self.reuse.keep_stream, (lease.stream,))
        if self.c.closed and self.pages is not None and self.pages.c.is_fenced:
            lease.use_on(lease.stream)
        cdef bint recorded = lease.streams is not None and not lease.torch_orders
        if not recorded and not self.waits_for_own_stream and not exported:
            core.free_block(block)
            return
        core.make_pending(block)
        deferred = DeferredBlock.__new__(DeferredBlock)
        deferred.block, deferred.pool, deferred.owner = block, self, lease.owner
        if exported:
            deferred.exported_bytes = lease.nbytes
            self.exports_waiting += lease.nbytes
            self.largest_waiting = max(self.largest_waiting, lease.nbytes)
        hand_over(self.reuse.defer, deferred, (lease.stream, lease.streams or [], exported))


cdef inline void untrack(core.Ledger* ledger, int index, u64 address) noexcept:
    cdef hooks.Tracker* tracker = hooks.trackers[index].load()
    if tracker != NULL and &tracker.ledger == ledger:
        tracker.note_free(address)


@cython.final
cdef class Untracked:
    """Inside it, what this thread takes from torch is not counted as an ordinary tensor."""

    def __enter__(self):
        hooks.begin_own_allocation()

    def __exit__(self, *exception):
        hooks.end_own_allocation()


# The pools that outlive everything, until their bins have been discarded.
cdef set kept_pools = set()


cdef int keep_for_good(Pool pool) except -1:
    """For one that a hooked block or the collector reaches, with no Python reference."""
    if pool not in kept_pools:
        for each in list(kept_pools):
            if core.discard_bins((<Pool>each).c[0]):
                kept_pools.discard(each)
        kept_pools.add(pool)
        Py_INCREF(pool)
    return 0


KNOWS_THIS_PYTHON = DM_KNOWN_PYTHON


cdef void begin_stack_use() noexcept:
    dm_watch_code_objects()
    core.process.stack_users.fetch_add(1)


def note_notebook():
    """Its refusals then say what a notebook holds on to."""
    core.process.is_interactive.store(True)
