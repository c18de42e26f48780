#include "pool/allocate.hpp"

namespace dm {

// A very large block unlike any that has been freed is likely to stay, and may stay mostly
// unwritten, as a key-value cache does. Used pages would be resident under it for good.
DM_SLOW_PATH static Block* take_on_fresh_pages(Pool& pool, Request& r, Reach reach) {
  r.wants_fresh = true;
  Block* b = take_block(pool, r, reach);
  if (!b) return nullptr;
  for (Range used : {b->range().below(r.fresh), b->range().above(r.fresh)})
    if (Range pages = used.inner(pool.page_size); pages.size()) pool.source->decommit(pages);
  r.fresh = b->range().inner(pool.page_size);
  return b;
}

Block* allocate(Pool& pool, Request& r, Reach reach) {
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

Block* allocate_from_other_pool(Pool& pool, Pool& other, u64 nbytes) {
  Block* b = take_from_other_pool(pool, other, Request(pool, nbytes));
  if (b && pool.guard) debugger.guard(b);
  return b;
}

Block* adopt(Pool& pool, u64 address, u64 size, u64 nbytes) {
  Admission room(pool, size);
  return room ? take_from_segment(pool, Request(pool, nbytes), {address, size}) : nullptr;
}

Block* adopt_pages(Pool& pool, u64 address, u64 size, u64 nbytes, u64 rounding) {
  Admission room(pool, size);
  Request r(pool, nbytes);
  LockWithNodes lock(pool);
  Charge whole{nbytes + rounding, r.charge.tags, nullptr};
  if (!room || !lock || !r.possible || !pool.ledger->admits(whole)) return nullptr;
  Block* b = add_segment(lock, pool, {address, size}, r.size_class);
  count_pages(lock, b, true);
  pool.ledger->note_need();
  set_rounding(lock, make_live(lock, b, r.charge), rounding);
  return b;
}

Block* adopt_unlimited(Pool& pool, u64 address, u64 nbytes) {
  Request r(pool, nbytes);
  r.unlimited = true;
  return take_from_segment(pool, r, {address, nbytes});
}

bool is_admitted(Pool& pool, u64 nbytes, const Block* old) {
  Request r(pool, nbytes);
  Lock lock(pool);
  return admits(pool, r, counted_charge(old));
}

bool is_refused_by(Ledger& ledger, const Tag* tag, u64 nbytes, const Block* old) {
  if (tag && !ledger.accounts.open(*current_tags())) return true;
  Lock lock(ledger);
  Charge replaced = counted_charge(old);
  if (tag) return ledger.over_budget(tag, {nbytes, current_tags(), nullptr}, replaced);
  return ledger.over_limit({nbytes, nullptr, nullptr}, replaced);
}

void tidy_after_free(Pool& pool) {
  AfterFree after;
  {
    Lock lock(pool);
    after = AfterFree(pool);
  }
  after.finish(pool);
}

DM_SLOW_PATH static void free_uncached(Block* b) {
  {
    Lock lock(b);
    set_rounding(lock, b, 0);
    end_use(lock, b);
    begin_release(lock, b);
  }
  release_segment(b);
}

DM_SLOW_PATH static void free_guarded(Block* b) {
  Pool& pool = *b->pool;
  u64 room;
  {
    Lock lock(pool);
    add_reference(b->use.charge.stack);  // for a report of a later write
    end_use(lock, b);
    set_state(lock, b, State::Quarantined);
    room = std::min(QUARANTINE, pool.cache_cap());
  }
  debugger.quarantine(b, room);
  tidy_after_free(pool);
}

DM_SLOW_PATH static void free_with_pages(Block* b) {
  Pool& pool = *b->pool;
  Range pages = b->range().inner(pool.page_size);
  {
    LockWithNodes lock(pool);
    end_use(lock, b);
    b = return_to_cache(lock, b);
    b = lock ? begin_purge(lock, b, pages) : nullptr;
  }
  if (b) decommit(b);
  tidy_after_free(pool);
}

DM_FAST_PATH void free_block(Block* b) {
  Pool& pool = *b->pool;
  if (!pool.heaps) return free_uncached(b);
  pool.freed_sizes.add(b->size);
  scrub(b);
  if (DM_OBSERVED(pool.guard)) return free_guarded(b);
  if (outlived_a_fork(b)) return free_with_pages(b);
  AfterFree after;
  {
    Lock lock(pool);
    end_use(lock, b);
    return_to_cache(lock, b);
    after = AfterFree(pool);
  }
  after.finish(pool);
}

void make_pending(Block* b) {
  Lock lock(b);
  if (b->state != State::Live) return;
  before_change(lock, b);
  set_state(lock, b, State::Pending);
  set_rounding(lock, b, 0);
  b->pool->ledger->remove_charge(b->use.charge);
  emit(lock, Action::FreeRequested, *b->pool, user_address(b), b->use.charge);
}

void make_live_again(Block* b) {
  Lock lock(b);
  if (b->state != State::Pending) return;
  before_change(lock, b);
  set_state(lock, b, State::Live);
  b->pool->ledger->add_charge(b->use.charge);
  for (Action action : {Action::FreeCompleted, Action::Alloc})
    emit(lock, action, *b->pool, user_address(b), b->use.charge);
}

Pool* open_pool(Ledger& ledger, PageSource* source, bool caches, u64 label, u64 alignment,
                bool debug) {
  auto pool = std::make_unique<Pool>();
  pool->ledger = &ledger;
  pool->source = source;
  pool->page_size = source ? source->page_size : 0;
  pool->staggers = source && source->cpu_cached;
  if (caches) pool->heaps.reset(new Heap[heap_count(*pool)]);
  pool->label = label;
  pool->alignment = alignment;
  pool->poisons = source && source->pages_on_demand && !debug;
  pool->guard = debug ? std::max(alignment, GUARD) : 0;
  return pool.release();
}

void close_pool(Pool& pool) {
  purger.forget(pool);
  {
    Lock lock(pool);
    pool.closed = true;
  }
  flush_side_caches(pool);
  purge(pool, UNLIMITED);
}

bool discard_bins(Pool& pool) {
  Lock lock(pool);
  if (!pool.closed || pool.mapped) return false;
  drop_spare_nodes(lock);
  Range bins =
      Range{u64(pool.heaps.get()), u64(pool.heaps.get() + heap_count(pool))}.inner(SYSTEM_PAGE);
  if (pool.heaps && madvise(pointer(bins.from), bins.size(), MADV_DONTNEED)) return false;
  return true;
}

bool destroy_pool(Pool* pool) {
  close_pool(*pool);
  if (Lock lock(*pool); pool->mapped) return false;
  if (HookCaches* caches = pool->hook_caches) delete caches->spilled;
  delete pool->hook_caches.load();
  delete pool;
  return true;
}

}  // namespace dm
