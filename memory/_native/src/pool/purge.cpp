#include "pool/purge.hpp"

namespace dm {

AddressMap<Block*, 10, 27> hooked_blocks;

Block* begin_purge(Lock& lock, Block* b, Range pages) {
  remove_cached(lock, b);
  b = cut_out(lock, b, pages, insert_cached);
  if (b->pool->poisons) unpoison(pages);
  count_pages(lock, b, false);
  set_state(lock, b, State::InTransit);
  return b;
}

static void release_purged(Pool& pool, const Segment& segment) {
  hooked_blocks.shrink(segment.range());
  pool.source->release(segment, nullptr);
}

// Makes a block with no pages available, or releases its segment if that has no pages at all.
static void finish_purge(Block* b) {
  Pool& pool = *b->pool;
  Segment segment;
  {
    Lock lock(pool);
    before_change(lock, b);
    end_growth_room_above(lock, b);
    b = return_purged(lock, b);
    if (!b->is_whole_segment()) return;
    remove_purged(lock, b);
    segment = remove_segment(lock, b);
  }
  release_purged(pool, segment);
}

void decommit(Block* b) {
  b->pool->source->decommit(b->range());
  hooked_blocks.shrink(b->range());
  finish_purge(b);
}

// For pages from `begin_purge`. False if the system keeps them, so that they count again. Those of
// a closed pool go with its last segment.
static bool decommit_or_keep(Block* b) {
  Pool& pool = *b->pool;
  if (!pool.source->decommit(b->range())) {
    pool.source->keeps_pages = true;
    if (Lock lock(pool); !pool.closed) {
      before_change(lock, b);
      count_pages(lock, b, true);
      return_to_cache(lock, b);
      return false;
    }
  }
  hooked_blocks.shrink(b->range());
  finish_purge(b);
  return true;
}

void begin_release(Lock& lock, Block* b) {
  set_state(lock, b, State::Releasing);
  b->pool->ledger->releasing += b->size;
}

void finish_release(Block* b) {
  Lock lock(b);
  before_change(lock, b);
  b->pool->ledger->releasing -= b->size;
  count_pages(lock, b, false);
  remove_segment(lock, b);
}

void release_segment(Block* b) {
  PageSource* source = b->pool->source;
  if (!source || source->release({b->address, b->size, b->owner}, b)) finish_release(b);
}

u64 purge(Pool& pool, u64 want, bool safe_only) {
  u64 done = 0;
  while (done < want) {
    Block* b;
    {
      LockWithNodes lock(pool);
      b = pool.by_age.first;
      if (!lock || !b || ((safe_only || pool.source->is_fenced) && !is_safe_to_share(b))) break;
      if (pool.source->keeps_pages && !pool.closed) break;
      if (!done) want = std::min(want, pool.ledger->purgeable);  // other threads may go on freeing
      if (pool.page_size) {
        Range pages = purgeable_part(b);
        pages.from = pages.to - std::min(pages.size(), round_up(want - done, pool.page_size));
        b = begin_purge(lock, b, pages);
      } else {
        remove_cached(lock, b);
        begin_release(lock, b);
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

void release_address_space(Pool& pool, bool all) {
  if (!pool.page_size || !pool.source->releases_parts) return;
  for (int size_class = 0; size_class <= SLABS;) {
    Segment segment;
    {
      LockWithNodes lock(pool);
      if (!all && pool.mapped <= 2 * pool.ledger->reserved.current + 32 * MiB) return;
      Block* b = lock ? pool.heaps[size_class].unused.large() : nullptr;
      if (!b || b->size < 2 * GRANULE) {
        ++size_class;
        continue;
      }
      remove_purged(lock, b);
      segment = remove_segment(lock, cut_out(lock, b, b->range().inner(GRANULE), insert_purged));
    }
    release_purged(pool, segment);
  }
}

u64 surplus(const Pool& pool, u64 incoming, u64 least, u64 share) {
  const Ledger& ledger = *pool.ledger;
  u64 need = std::max(ledger.recent_need(), ledger.needed() + incoming);
  u64 allowed =
      std::min(need + least + std::max(need / share, ledger.churn_slack), pool.cache_cap());
  return minus(ledger.reserved.current - ledger.releasing + incoming, allowed);
}

}  // namespace dm
