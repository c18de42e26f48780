// Clearing and copying a block without touching more pages than it needs. Programs count on a large
// `zeros` or `empty` costing nothing until it is written, even if it is resized.
#pragma once

#include "pool/pool.hpp"

namespace dm {

// Below this, writing bytes is cheaper than a system call on their pages. glibc maps from here too.
constexpr u64 WORTH_PAGING = 128 * KiB;

// Cached pages are far quicker to clear than to fault in again, but stay resident under a block
// that may never be written. So this many live bytes may be cleared, and the rest are decommitted.
// A program whose zeros turn out to have been written when they are freed earns more.
constexpr u64 MOST_CLEARED = 32 * MiB;
extern std::atomic<u64> cleared_bytes;

void forget_zeros(Block* b);

inline void forget_cleared(Block* b) {
  if (b->use.zeroed != Zeroed::No) forget_zeros(b);
}

// memcpy that leaves a sparse block sparse, as glibc's realloc does from 128 KiB. Only reading can
// tell that a page is unwritten: one that is not resident may be in swap.
void copy_sparsely(Pool& pool, Range from, u64 to);

// For a new block on the host, without the lock.
void zero_block(Block* b, const Request& r);

}  // namespace dm
