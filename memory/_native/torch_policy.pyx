"""A model of torch's CUDA caching allocator with its default settings, on made-up addresses.

Each stream has a pool for requests up to 1 MiB and one for larger ones. A request takes the
smallest free block that holds it, and else a new segment. Segments go back only when the device
is full, and then all those that are wholly free.
"""

cimport cython
from cython.operator cimport dereference, predecrement, preincrement
from libc.stdint cimport uint64_t as u64
from libcpp.map cimport map as ordered_map
from libcpp.pair cimport pair
from libcpp.set cimport set as ordered_set

cdef enum:
    UNIT = 512
    LARGEST_SMALL = 1 << 20
    GRANULE = 2 << 20
    LARGEST_MEDIUM = (10 << 20) - 1
    MEDIUM_SEGMENT = 20 << 20
    OUTSIDE = 0  # the pool of pages that are not torch's

cdef struct Block:
    u64 size, requested, segment, pool
    bint is_free

ctypedef pair[u64, u64] Fit  # a size and an address
ctypedef ordered_map[u64, Block].iterator Position


cdef inline u64 round_up(u64 nbytes, u64 unit) noexcept:
    return (nbytes + unit - 1) // unit * unit


@cython.final
cdef class TorchPolicy:
    cdef readonly u64 capacity, allocated, reserved, reserved_peak
    cdef u64 top  # above every segment so far
    cdef ordered_map[u64, Block] blocks  # by address
    cdef ordered_map[u64, ordered_set[Fit]] free_blocks  # by pool
    cdef dict streams  # their numbers, by label

    def __init__(self, u64 capacity):
        self.capacity, self.top, self.streams = capacity, GRANULE, {}

    def allocate(self, u64 nbytes, stream):
        """The address of a block of 1 byte or more, or None."""
        cdef u64 size = round_up(nbytes, UNIT), address
        cdef bint is_small = size <= LARGEST_SMALL
        cdef u64 pool = 2 * self.streams.setdefault(stream, len(self.streams) + 1) + is_small
        cdef ordered_set[Fit].iterator fit = self.free_blocks[pool].lower_bound(Fit(size, 0))
        if fit != self.free_blocks[pool].end():
            address = dereference(fit).second
            self.free_blocks[pool].erase(fit)
        else:
            is_medium = not is_small and size <= LARGEST_MEDIUM
            address = self.add_segment(MEDIUM_SEGMENT if is_medium else size, pool)
            if not address:
                return None
        cdef Block* block = &self.blocks[address]
        cdef u64 rest = block.size - size
        if rest > (0 if is_small else LARGEST_SMALL):
            block.size = size
            self.blocks[address + size] = Block(rest, 0, block.segment, pool, True)
            self.free_blocks[pool].insert(Fit(rest, address + size))
        block.is_free, block.requested = False, nbytes
        self.allocated += nbytes
        return address

    def allocate_outside(self, u64 nbytes):
        """Likewise, for whole pages of the device that go back to it at their free."""
        cdef u64 address = self.add_segment(nbytes, OUTSIDE)
        if not address:
            return None
        self.blocks[address].requested = nbytes
        self.allocated += nbytes
        return address

    cdef u64 add_segment(self, u64 size, u64 pool) except? 0:
        cdef u64 address = self.top
        size = round_up(size, GRANULE)
        if size > self.capacity - self.reserved:
            self.release_free_segments()
        if size > self.capacity - self.reserved:
            return 0
        self.top += size
        self.reserved += size
        self.reserved_peak = max(self.reserved_peak, self.reserved)
        self.blocks[address] = Block(size, 0, address, pool, False)
        return address

    cdef void release_free_segments(self) noexcept:
        cdef Position at = self.blocks.begin(), above
        cdef Block block
        while at != self.blocks.end():
            above, block = at, dereference(at).second
            preincrement(above)
            if block.is_free and block.segment == dereference(at).first and (
                above == self.blocks.end() or dereference(above).second.segment != block.segment
            ):
                self.reserved -= block.size
                self.take_out(at)
            at = above

    def free(self, u64 address):
        cdef Position at = self.blocks.find(address), other = at
        cdef Block block = dereference(at).second
        self.allocated -= block.requested
        if block.pool == OUTSIDE:
            self.reserved -= block.size
            self.blocks.erase(at)
            return
        preincrement(other)
        if other != self.blocks.end() and self.merges(other, block):
            block.size += self.take_out(other)
        if address != block.segment:
            other = at
            predecrement(other)
            if self.merges(other, block):
                self.blocks.erase(at)
                address = dereference(other).first
                block.size += self.take_out(other)
        block.is_free = True
        self.blocks[address] = block
        self.free_blocks[block.pool].insert(Fit(block.size, address))

    cdef bint merges(self, Position other, Block block) noexcept:
        cdef Block neighbour = dereference(other).second
        return neighbour.is_free and neighbour.segment == block.segment

    cdef u64 take_out(self, Position at) noexcept:
        """A free block, whose size it gives."""
        cdef Block block = dereference(at).second
        self.free_blocks[block.pool].erase(Fit(block.size, dereference(at).first))
        self.blocks.erase(at)
        return block.size
