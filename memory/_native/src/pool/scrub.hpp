// Undoing what a block's user has done to its pages with mprotect, madvise or mlock. The next user
// would find them read-only, or missing in a fork.
//
// malloc gets clean pages by unmapping, which it does for any block from 32 MiB and for smaller
// ones until such a size has been freed. We clean more than that: all from 4 MiB, and smaller ones
// unless their size is being freed so often that the system calls would slow the program down.
#pragma once

#include <time.h>

#include "pool/cache.hpp"

namespace dm {

// Each power of two has a token bucket, which allows 256 at once and 500 a second. Once empty, it
// stays so until that size has had a pause, so a hot loop makes no system call at all.
inline bool is_worth_scrubbing(u64 nbytes) {
  constexpr u64 ALWAYS = 4 * MiB, INTERVAL_NS = 2'000'000, PAUSE_NS = 50'000'000, BURST = 256;
  static std::atomic<u64> empty_until[64];
  if (nbytes < 4 * KiB || nbytes >= ALWAYS) return nbytes >= ALWAYS;
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  u64 now = time.tv_sec * u64{1'000'000'000} + time.tv_nsec + BURST * INTERVAL_NS;
  std::atomic<u64>& until = empty_until[63 - __builtin_clzll(nbytes)];
  u64 seen = until.load(std::memory_order_relaxed);
  bool has_token = seen <= now;
  u64 next = has_token ? std::max(seen, now - BURST * INTERVAL_NS) + INTERVAL_NS : now + PAUSE_NS;
  if (next != seen) until.store(next, std::memory_order_relaxed);
  return has_token;
}

// For whole pages that `nbytes` have been freed from.
inline void scrub(Pool& pool, Range pages, u64 nbytes) {
  if (pool.has_host_pages() && pages.size() && is_worth_scrubbing(nbytes))
    pool.source->scrub(pages);
}

// Also the pages at its ends, unless a neighbour is using them.
void scrub_with_edges(const Block* b);

// For a block that is about to be freed, without the lock.
inline void scrub(const Block* b) {
  if (b->pool->has_host_pages() && is_worth_scrubbing(b->size)) scrub_with_edges(b);
}

}  // namespace dm
