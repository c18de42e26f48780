// Giving cached memory back to its source.
//
// Each function takes the lock itself, for one block at a time, and calls the source outside it.
#pragma once

#include "address_map.hpp"
#include "cache.hpp"

namespace dm {

// The hooks' callers give back a bare pointer. No two hooked blocks begin in the same KiB.
inline AddressMap<Block*, 10, 27> hooked_blocks;

// Under the lock: takes whole pages out of a cached block, and stops counting them.
inline Block* begin_purge(Block* b, Range pages) {
  remove_cached(b);
  b = cut_out(b, pages, insert_cached);
  count_pages(b, false);
  b->state = State::InTransit;
  return b;
}

inline void release_purged(Pool& pool, const Segment& segment) {
  hooked_blocks.shrink(segment.range());
  pool.source->release(segment, nullptr);
}

// Makes a block with no pages available, or releases its segment if that has no pages at all.
inline void finish_purge(Block* b) {
  Pool& pool = *b->pool;
  Segment segment;
  {
    Lock lock;
    nodes.before_change(b);
    end_growth_room_above(b);
    b = return_purged(b);
    if (!b->is_whole_segment()) return;
    remove_purged(b);
    segment = remove_segment(b);
  }
  release_purged(pool, segment);
}

inline void decommit(Block* b) {
  b->pool->source->decommit(b->range());
  hooked_blocks.shrink(b->range());
  finish_purge(b);
}

// For pages from `begin_purge`. False if the system keeps them, so that they count again. Those of
// a closed pool go with its last segment.
inline bool decommit_or_keep(Block* b) {
  Pool& pool = *b->pool;
  if (!pool.source->decommit(b->range())) {
    pool.source->keeps_pages = true;
    if (Lock lock; !pool.closed) {
      nodes.before_change(b);
      count_pages(b, true);
      return_to_cache(b);
      return false;
    }
  }
  hooked_blocks.shrink(b->range());
  finish_purge(b);
  return true;
}

// Under the lock: a segment that is in no bin starts on its way back. It counts as reserved until
// it is gone, since its stream may have work queued on it.
inline void begin_release(Block* b) {
  b->state = State::Releasing;
  b->pool->ledger->releasing += b->size;
}

inline void finish_release(Block* b) {
  Lock lock;
  nodes.before_change(b);
  b->pool->ledger->releasing -= b->size;
  count_pages(b, false);
  remove_segment(b);
}

inline void release_segment(Block* b) {
  PageSource* source = b->pool->source;
  if (!source || source->release({b->address, b->size, b->owner}, b)) finish_release(b);
}

inline bool is_safe_to_share(const Block* b) { return b->freed_at < b->pool->fences_passed; }

// Gives back about `want` bytes, the longest free first, and says how many. With `safe_only` it
// leaves the segments that the pool's stream may still be using.
DM_SLOW_PATH u64 purge(Pool& pool, u64 want, bool safe_only = false) {
  u64 done = 0;
  while (done < want) {
    Block* b;
    {
      LockWithNodes lock;
      b = pool.by_age.first;
      if (!lock || !b || (safe_only && !is_safe_to_share(b))) break;
      if (pool.source->keeps_pages && !pool.closed) break;
      if (!done) want = std::min(want, pool.ledger->purgeable);  // other threads may go on freeing
      if (pool.page_size) {
        Range pages = purgeable_part(b);
        pages.from = pages.to - std::min(pages.size(), round_up(want - done, pool.page_size));
        b = begin_purge(b, pages);
      } else {
        remove_cached(b);
        begin_release(b);
      }
    }
    u64 size = b->size;
    if (!pool.page_size)
      release_segment(b);
    else if (!decommit_or_keep(b))
      break;
    done += size;
  }
  return done;
}

// Gives back the address space of large purged ranges, which splits their segments. Unless `all`,
// only while the pool has more addresses without pages than with.
inline void release_address_space(Pool& pool, bool all) {
  if (!pool.page_size || !pool.source->releases_parts) return;
  for (int size_class = 0; size_class <= SLABS;) {
    Segment segment;
    {
      LockWithNodes lock;
      if (!all && pool.mapped <= 2 * pool.ledger->reserved.current + 32 * MiB) return;
      Block* b = lock ? pool.heaps[size_class].unused.large() : nullptr;
      if (!b || b->size < 2 * GRANULE) {
        ++size_class;
        continue;
      }
      remove_purged(b);
      segment = remove_segment(cut_out(b, b->range().inner(GRANULE), insert_purged));
    }
    release_purged(pool, segment);
  }
}

// Under the lock: how much cache has to go before `incoming` more bytes are committed, if
// `reserved` is to stay within the limit, and within a slack of the recent need. The slack is
// `least`, and one part in `share` of the need.
inline u64 surplus(const Pool& pool, u64 incoming, u64 least, u64 share) {
  const Ledger& ledger = *pool.ledger;
  u64 need = std::max(ledger.recent_need(), ledger.needed() + incoming);
  u64 allowed = std::min(need + least + need / share, pool.cache_cap());
  return minus(ledger.reserved.current - ledger.releasing + incoming, allowed);
}

}  // namespace dm
