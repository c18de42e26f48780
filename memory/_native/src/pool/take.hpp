// From a request to a block: the cache first, and then the source.
#pragma once

#include "pool/grow_pages.hpp"
#include "pool/grow_segments.hpp"

namespace dm {

enum class Reach {
  Cache,   // the best fit among cached blocks
  Source,  // failing that, more memory
  Gaps,    // the last resort: any cached block that fits, of either size class
};

// A search looks at a few blocks of the request's own bin, so this repeats it for all of them.
Block* take_any_gap(Pool& pool, Request& r);

// Null if a limit refuses, or there is no room within reach.
inline Block* take_block(Pool& pool, Request& r, Reach reach) {
  Block* b = nullptr;
  {
    LockWithNodes lock(pool);
    if (!lock || !admits(pool, r)) return nullptr;
    if (pool.heaps) b = take_cached(lock, pool, r);
  }
  if (!b && reach == Reach::Source)
    b = pool.page_size ? grow_by_pages(pool, r) : grow_by_segment(pool, r);
  if (!b && reach == Reach::Gaps && pool.heaps) b = take_any_gap(pool, r);
  return b;
}

}  // namespace dm
