#include "pool/grow_segments.hpp"

namespace dm {

// Under the lock. A size that keeps coming, as a model's do, gets the first multiple of itself
// that nearly fills whole granules. Any other gets no more than it needs.
static u64 segment_size(const Pool& pool, const Request& r) {
  if (!pool.heaps) return r.size;
  if (r.size_class == LARGE && pool.has_grown_for(r.size)) {
    u64 room = std::min(32 * MiB, minus(pool.cache_cap(), pool.ledger->used));
    for (u64 filled = r.size; filled <= room; filled += r.size)
      if (u64 whole = round_up(filled, GRANULE); whole - filled <= whole / 32) return whole;
  }
  return round_up(r.size, GRANULE);
}

// Under the lock: the cache, of all the place's pools, that should go before this one grows.
static u64 surplus_segments(const Pool& pool, const Request& r) {
  return surplus(pool, segment_size(pool, r), 8 * MiB, 128);
}

Block* take_from_segment(Pool& pool, const Request& r, const Segment& segment) {
  LockWithNodes lock(pool);
  if (!lock || !admits(pool, r)) return nullptr;
  Block* b = add_segment(lock, pool, segment, r.size_class);
  count_pages(lock, b, true);
  if (pool.heaps) {
    pool.grown_for[pool.growths++ % 8] = r.size;
    insert_cached(lock, b);
    return hand_out(lock, b, r);
  }
  pool.ledger->note_need();
  return make_live(lock, b, r.charge);
}

Block* grow_by_segment(Pool& pool, const Request& r) {
  u64 wanted, excess;
  {
    Lock lock(pool);
    wanted = segment_size(pool, r);
    excess = surplus_segments(pool, r);
  }
  purge(pool, excess);
  Admission room(pool, wanted);
  Segment segment = room ? pool.source->reserve(r.size, wanted) : Segment{};
  if (!segment.size) return nullptr;
  Block* b = take_from_segment(pool, r, segment);
  if (!b) pool.source->release(segment, nullptr);
  return b;
}

Block* take_from_other_pool(Pool& pool, Pool& other, const Request& r) {
  LockWithNodes lock(pool);
  Block* b = lock && admits(pool, r) ? other.heaps[r.size_class].unused.best_fit(r.size) : nullptr;
  if (!b || !is_safe_to_share(b) || would_pin_segment(b, r)) return nullptr;
  remove_cached(lock, b);
  other.mapped -= b->size;
  pool.mapped += b->size;
  b->pool = &pool;
  insert_cached(lock, b);
  return hand_out(lock, b, r);
}

u32 begin_fence(Pool& pool) {
  Lock lock(pool);
  Block* oldest = pool.by_age.first;
  return !oldest || is_safe_to_share(age_links(oldest).prev) ? 0 : ++pool.fences;
}

void pass_fence(Pool& pool, u32 fence) {
  Lock lock(pool);
  pool.fences_passed = std::max(pool.fences_passed, fence);
}

u64 surplus_before_growth(Pool& pool, u64 nbytes) {
  Request r(pool, nbytes);
  Lock lock(pool);
  return surplus_segments(pool, r);
}

}  // namespace dm
