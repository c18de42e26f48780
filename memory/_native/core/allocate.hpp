// The core's entry points for a block's life. Each takes the lock itself.
#pragma once

#include "purger.hpp"
#include "scrub.hpp"
#include "take.hpp"

namespace dm {

// A very large block unlike any that has been freed is likely to stay, and may stay mostly
// unwritten, as a key-value cache does. Used pages would be resident under it for good.
DM_SLOW_PATH Block* take_on_fresh_pages(Pool& pool, Request& r, Reach reach) {
  r.wants_fresh = true;
  Block* b = take_block(pool, r, reach);
  if (!b) return nullptr;
  for (Range used : {b->range().below(r.fresh), b->range().above(r.fresh)})
    if (Range pages = used.inner(pool.page_size); pages.size()) pool.source->decommit(pages);
  r.fresh = b->range().inner(pool.page_size);
  return b;
}

// Null if a limit refuses, or there is no room within reach.
inline Block* allocate(Pool& pool, Request& r, Reach reach) {
  bool may_be_sparse =
      pool.freed_sizes.is_new(r.size) && pool.heaps && pool.source->pages_on_demand;
  Block* b = may_be_sparse ? take_on_fresh_pages(pool, r, reach) : take_block(pool, r, reach);
  if (b && r.size_class == LARGE) pool.source->prepare(b->range(), r.huge_pages);
  if (DM_OBSERVED(pool.guard) && b) debugger.guard(b);
  return b;
}

DM_FAST_PATH Block* allocate(Pool& pool, u64 nbytes, Reach reach) {
  Request r(pool, nbytes);
  return allocate(pool, r, reach);
}

inline Block* allocate_from_other_pool(Pool& pool, Pool& other, u64 nbytes) {
  Block* b = take_from_other_pool(pool, other, Request(pool, nbytes));
  if (b && pool.guard) debugger.guard(b);
  return b;
}

// Counts memory that others manage, in a pool with no source. Null if a limit refuses.
inline Block* adopt(Pool& pool, u64 address, u64 size, u64 nbytes) {
  JobClaim room(pool, size);
  return room ? take_from_segment(pool, Request(pool, nbytes), {address, size}) : nullptr;
}

// Likewise, whatever the limits say.
inline Block* adopt_unlimited(Pool& pool, u64 address, u64 nbytes) {
  Request r(pool, nbytes);
  r.unlimited = true;
  return take_from_segment(pool, r, {address, nbytes});
}

// Whether the limits allow `nbytes`, in place of `old` if there is one.
inline bool is_admitted(Pool& pool, u64 nbytes, const Block* old) {
  Request r(pool, nbytes);
  Lock lock;
  return admits(pool, r, is(old, State::Live) ? old->use.charge : Charge{});
}

// Whether an open tag's budget refuses `nbytes` in place of `old`; with no tag, the limit.
inline bool is_refused_by(Ledger& ledger, const Tag* tag, u64 nbytes, const Block* old) {
  if (tag && !ledger.accounts.open(*current_tags())) return true;
  Lock lock;
  Charge replaced = is(old, State::Live) ? old->use.charge : Charge{};
  if (tag) return ledger.over_budget(tag, nbytes, replaced);
  return ledger.over_limit({nbytes, nullptr, nullptr}, replaced);
}

// What a free has left to do once it has let go of the lock. It is made under the lock.
class AfterFree {
 public:
  AfterFree() = default;

  explicit AfterFree(Pool& pool) {
    const Ledger& ledger = *pool.ledger;
    // Two granules of grace, or a tight limit would cost a system call for every block.
    u64 grace = pool.closed ? 0 : 2 * GRANULE;
    if (ledger.purgeable <= grace) return;
    u64 over = std::min(minus(ledger.reserved.current, pool.cache_cap()), ledger.purgeable);
    if (over > grace && (pool.page_size || pool.closed)) purge_ = pool.closed ? UNLIMITED : over;
    wake_ = ledger.purgeable >= WORTH_WATCHING && pool.wakes_purger.load(std::memory_order_relaxed);
  }

  void finish(Pool& pool) const {
    if (purge_) purge(pool, purge_);
    if (wake_) purger.wake();
  }

 private:
  u64 purge_ = 0;
  bool wake_ = false;
};

inline void tidy_after_free(Pool& pool) {
  AfterFree after;
  {
    Lock lock;
    after = AfterFree(pool);
  }
  after.finish(pool);
}

DM_SLOW_PATH void free_uncached(Block* b) {
  {
    Lock lock;
    end_use(b);
    begin_release(b);
  }
  release_segment(b);
}

DM_SLOW_PATH void free_guarded(Block* b) {
  Pool& pool = *b->pool;
  u64 room;
  {
    Lock lock;
    add_reference(b->use.charge.stack);  // for a report of a later write
    end_use(b);
    b->state = State::Quarantined;
    room = std::min(QUARANTINE, pool.cache_cap());
  }
  debugger.quarantine(b, room);
  tidy_after_free(pool);
}

// For a block that is live or pending.
DM_FAST_PATH void free_block(Block* b) {
  Pool& pool = *b->pool;
  if (!pool.heaps) return free_uncached(b);
  pool.freed_sizes.add(b->size);
  scrub(b);
  if (DM_OBSERVED(pool.guard)) return free_guarded(b);
  AfterFree after;
  {
    Lock lock;
    end_use(b);
    return_to_cache(b);
    after = AfterFree(pool);
  }
  after.finish(pool);
}

// Stops counting a block as allocated, without making it available.
inline void make_pending(Block* b) {
  Lock lock;
  if (b->state != State::Live) return;
  nodes.before_change(b);
  b->state = State::Pending;
  b->pool->ledger->remove_charge(b->use.charge);
  emit(Action::FreeRequested, *b->pool, user_address(b), b->use.charge);
}

// Undoes that, whatever the limits now say.
inline void make_live_again(Block* b) {
  Lock lock;
  if (b->state != State::Pending) return;
  nodes.before_change(b);
  b->state = State::Live;
  b->pool->ledger->add_charge(b->use.charge);
  for (Action action : {Action::FreeCompleted, Action::Alloc})
    emit(action, *b->pool, user_address(b), b->use.charge);
}

inline int heap_count(const Pool& pool) { return pool.page_size ? 3 : 2; }

inline Pool* open_pool(Ledger& ledger, PageSource* source, bool caches, u64 label, u64 alignment,
                       bool debug) {
  auto pool = std::make_unique<Pool>();
  pool->ledger = &ledger;
  pool->source = source;
  pool->page_size = source ? source->page_size : 0;
  pool->staggers = source && source->cpu_cached;
  if (caches) pool->heaps.reset(new Heap[heap_count(*pool)]);
  pool->label = label;
  pool->alignment = alignment;
  pool->guard = debug ? std::max(alignment, GUARD) : 0;
  return pool.release();
}

// Gives its cache back, and keeps none from now on. Its blocks stay valid.
inline void close_pool(Pool& pool) {
  purger.forget(pool);
  {
    Lock lock;
    pool.closed = true;
  }
  flush_side_caches(pool);
  purge(pool, UNLIMITED);
}

// For a pool that can never be destroyed: gives back the pages of its bins, which are all zeros
// once it is closed and empty. False if it is not. The one system call is under the lock, since a
// thread that came too late for the pool may still put a block in it.
inline bool discard_bins(Pool& pool) {
  Lock lock;
  if (!pool.closed || pool.mapped) return false;
  if (Heap* heaps = pool.heaps.get())
    discard_pages(Range{u64(heaps), u64(heaps + heap_count(pool))}.inner(SYSTEM_PAGE));
  return true;
}

// False if it still has memory, and so must be leaked along with its ledger and its source.
inline bool destroy_pool(Pool* pool) {
  close_pool(*pool);
  if (Lock lock; pool->mapped) return false;
  delete pool->hook_caches.load();
  delete pool;
  return true;
}

}  // namespace dm
