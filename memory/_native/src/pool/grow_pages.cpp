#include "pool/grow_pages.hpp"

namespace dm {

// Under the lock: a cached block with a whole granule in it, or null.
static Block* find_granules(const Pool& pool) {
  for (int size_class = 0; size_class <= SLABS; ++size_class)
    for (u64 size : {GRANULE, 2 * GRANULE})
      if (Block* b = pool.heaps[size_class].cached.best_fit(size);
          b && b->range().inner(GRANULE).size())
        return b;
  return nullptr;
}

// Moves idle pages behind the granules of `target`. That takes a hundredth of the time that new
// ones would take to fault in.
static void move_idle_pages(Pool& pool, Range target, u64 incoming) {
  while (target.size() && pool.source->can_move()) {
    Block* b;
    {
      LockWithNodes lock(pool);
      u64 want = std::min(round_up(surplus(pool, incoming, 4 * MiB, 128), GRANULE), target.size());
      if (!lock || !want || !(b = find_granules(pool))) return;
      Range granules = b->range().inner(GRANULE);
      b = begin_purge(lock, b, {granules.to - std::min(granules.size(), want), granules.to});
    }
    for (u64 at = b->address; at < b->end() && pool.source->move({at, at + GRANULE}, target.from);
         at += GRANULE)
      target.from += GRANULE;
    decommit(b);
  }
}

// Blocks of mixed sizes that come and go leave holes of about an eighth of their bytes, however
// they are placed. Purging one hole to commit another then faults the same memory in again and
// again. So each page that is traded in that way earns the pool one more of cache.
static void note_churn(Lock& lock, u64 traded) {
  Ledger& ledger = lock.ledger;
  ledger.churn_slack = std::min(ledger.churn_slack + traded, ledger.recent_need() / 8);
}

bool commit_pages(Pool& pool, Range range, bool keep_zero) {
  if (!keep_zero) move_idle_pages(pool, range.inner(GRANULE), range.size());
  u64 excess;
  {
    Lock lock(pool);
    excess = surplus(pool, range.size(), 8 * MiB, 64);
    if (excess && pool.has_host_pages()) note_churn(lock, std::min(excess, range.size()));
  }
  purge(pool, excess);
  return pool.source->commit(range);
}

static Block* claim_cached(Lock& lock, Block* b) {
  if (!is(b, State::Cached)) return nullptr;
  remove_cached(lock, b);
  set_state(lock, b, State::Claimed);
  return b;
}

Claim claim_up_to(Lock& lock, Block* purged, u64 end, bool ahead) {
  Claim claim{claim_cached(lock, purged->below), purged};
  if (end > purged->end()) claim.above = claim_cached(lock, purged->above);
  end = round_up(end, ahead ? purged->pool->source->commit_step : purged->pool->page_size);
  remove_purged(lock, purged);
  if (end < purged->end())
    if (Block* rest = split_at(lock, purged, end); rest->state == State::Purged)
      insert_purged(lock, rest);
  set_state(lock, purged, State::InTransit);
  return claim;
}

Block* join_claim(Lock& lock, const Claim& claim) {
  for (Block* b : {claim.below, claim.gap, claim.above})
    if (b) before_change(lock, b);
  count_pages(lock, claim.gap, true);
  set_state(lock, claim.gap, State::Claimed);
  if (claim.above) absorb_above(lock, claim.gap);
  if (claim.below) absorb_above(lock, claim.below);
  return claim.below ? claim.below : claim.gap;
}

bool commit_claim(const Claim& claim, const Admission& room, bool keep_zero) {
  if (room && commit_pages(*claim.gap->pool, claim.gap->range(), keep_zero)) return true;
  {
    Lock lock(claim.gap);
    for (Block* b : {claim.below, claim.above})
      if (b) {
        before_change(lock, b);
        return_to_cache(lock, b);
      }
  }
  decommit(claim.gap);  // some pages may have been moved in
  return false;
}

// Under the lock: a purged block that fits `size` together with its cached neighbours, or null.
static Block* find_purged(const Heap& heap, u64 size, u64 page) {
  auto fits = [=](const Block* b) {
    return is(b, State::Purged) && cached_size(b->below) + b->size + cached_size(b->above) >= size;
  };
  if (Block* large = heap.cached.large(); large && fits(large->above)) return large->above;
  // A hole that was purged has lost the pages at its ends to its neighbours.
  for (u64 least : {minus(size, 2 * page), minus(size, page), size})
    if (Block* b = heap.unused.best_fit(least); fits(b)) return b;
  return nullptr;
}

Segment reserve_granules(Pool& pool, u64 size, u64 wanted) {
  u64 unit = std::max(GRANULE, pool.page_size), least = round_up(size, unit);
  return pool.source->reserve(least, std::max(least, round_up(wanted, unit)));
}

// Claims room for a request, from a purged block and its cached neighbours.
static Claim claim_for(Lock& lock, Block* purged, const Request& r) {
  Block* first = cached_size(purged->below) ? purged->below : purged;
  u64 end = first->address + r.size, lead = lead_before(first, r);
  if (end + lead <= purged->end()) end += lead;
  // What is committed ahead is no longer known to be zero.
  return claim_up_to(lock, purged, std::max(end, purged->address + 1),
                     !r.wants_fresh && !r.is_tight);
}

// Blocks merge only within a segment, so one is extended where that can be done. Otherwise a new
// one has room for a few such blocks. Either way the addresses stay in proportion to their use:
// they count against `ulimit -v`, and mlockall makes them resident.
static Segment reserve_more(Pool& pool, u64 size, u64 end, u64 mapped, bool& extensible) {
  u64 step = round_up(std::max(size + 4 * KiB, std::min(mapped / 8, 64 * MiB)), GRANULE);
  Segment segment = end ? pool.source->extend(end, step) : Segment{};
  if (!segment.size) segment = pool.source->extend(0, step);
  if ((extensible = segment.size)) return segment;
  u64 wanted = std::max(std::min(mapped, GiB), 4 * std::min(size, GiB));
  // A device's addresses count against nothing, and its pages are slow to commit again elsewhere.
  return reserve_granules(pool, size, pool.has_host_pages() ? wanted : 16 * wanted);
}

// Under the lock: the purged block that a request should grow into, or null if its segment had
// better be extended first.
static Block* choose_purged(Pool& pool, const Request& r) {
  Heap& heap = pool.heaps[r.size_class];
  Block* fit = find_cached(pool, r.size_class, r.size);
  Block* purged =
      fit && needs_pages_for_lead(fit, r) ? fit->above : find_purged(heap, r.size, pool.page_size);
  if (!purged || purged != heap.top) return purged;
  Block* first = cached_size(purged->below) ? purged->below : purged;
  return first->address + lead_before(first, r) + r.size <= purged->end() ? purged : nullptr;
}

// An empty claim if the source refuses.
static Claim find_room(Pool& pool, const Request& r) {
  Heap& heap = pool.heaps[r.size_class];
  u64 end, mapped;
  {
    LockWithNodes lock(pool);
    if (!lock) return {};
    if (Block* purged = choose_purged(pool, r)) return claim_for(lock, purged, r);
    end = heap.top ? heap.top->end() : 0;
    mapped = pool.mapped;
  }
  bool extensible;
  Segment segment = reserve_more(pool, r.size, end, mapped, extensible);
  if (LockWithNodes lock(pool); lock) {
    if (!segment.size) {  // a fit with no lead will do, then
      Block* purged = find_purged(heap, r.size, pool.page_size);
      return purged ? claim_for(lock, purged, r) : Claim{};
    }
    Block* purged = add_segment(lock, pool, segment, r.size_class);
    if (extensible && heap.top && heap.top->end() == purged->address) {
      purged->below = heap.top;
      heap.top->above = purged;
    }
    if (extensible) heap.top = purged;
    return claim_for(lock, return_purged(lock, purged), r);
  }
  if (segment.size) pool.source->release(segment, nullptr);
  return {};
}

Block* grow_by_pages(Pool& pool, Request& r) {
  Claim claim = find_room(pool, r);
  if (!claim.gap) return nullptr;
  Admission room(pool, claim.gap->size);
  if (!commit_claim(claim, room, r.wants_fresh)) {
    bool may_fit_tightly = !pool.has_host_pages() && pool.page_size < pool.source->commit_step;
    return may_fit_tightly && !std::exchange(r.is_tight, true) ? grow_by_pages(pool, r) : nullptr;
  }
  if (r.wants_fresh) r.fresh = claim.gap->range();
  LockWithNodes lock(pool);
  Block* b = return_to_cache(lock, join_claim(lock, claim));
  // Limits are weighed at the last step, so a failure on the way leaves nothing to undo.
  return lock && admits(pool, r) ? hand_out(lock, b, r) : nullptr;
}

}  // namespace dm
