// How a pool with a paged source grows: it commits pages in a purged range, beside cached bytes
// where it can, and pays for them with pages that lie idle elsewhere.
#pragma once

#include "job_limit.hpp"

namespace dm {

// Under the lock: a cached block with a whole granule in it, or null.
inline Block* find_granules(const Pool& pool) {
  for (int size_class = 0; size_class <= SLABS; ++size_class)
    for (u64 size : {GRANULE, 2 * GRANULE})
      if (Block* b = pool.heaps[size_class].cached.best_fit(size);
          b && b->range().inner(GRANULE).size())
        return b;
  return nullptr;
}

// Moves idle pages behind the granules of `target`. That takes a hundredth of the time that new
// ones would take to fault in.
inline void move_idle_pages(Pool& pool, Range target, u64 incoming) {
  while (target.size() && pool.source->can_move()) {
    Block* b;
    {
      LockWithNodes lock;
      u64 want = std::min(round_up(surplus(pool, incoming, 4 * MiB, 128), GRANULE), target.size());
      if (!lock || !want || !(b = find_granules(pool))) return;
      Range granules = b->range().inner(GRANULE);
      b = begin_purge(b, {granules.to - std::min(granules.size(), want), granules.to});
    }
    for (u64 at = b->address; at < b->end() && pool.source->move({at, at + GRANULE}, target.from);
         at += GRANULE)
      target.from += GRANULE;
    decommit(b);
  }
}

// Commits a range that no other thread can reach, after making room for it. Pages that cannot be
// moved have to be faulted in again once they are purged, so those get more slack.
inline bool commit_pages(Pool& pool, Range range, bool keep_zero) {
  if (!keep_zero) move_idle_pages(pool, range.inner(GRANULE), range.size());
  u64 excess;
  {
    Lock lock;
    excess = surplus(pool, range.size(), 8 * MiB, 64);
  }
  purge(pool, excess);
  return pool.source->commit(range);
}

// A range that is being committed, and the cached blocks on either side that count on it.
struct Claim {
  Block *below = nullptr, *gap = nullptr, *above = nullptr;
};

inline u64 cached_size(const Block* b) { return is(b, State::Cached) ? b->size : 0; }

inline Block* claim_cached(Block* b) {
  if (!is(b, State::Cached)) return nullptr;
  remove_cached(b);
  b->state = State::Claimed;
  return b;
}

// Under the lock: claims what it takes to reach `end` from a purged block, which with its cached
// neighbours is long enough. With `ahead` it goes on to the end of a commit step, so that the next
// requests find pages, and whole granules can be moved in.
inline Claim claim_up_to(Block* purged, u64 end, bool ahead) {
  Claim claim{claim_cached(purged->below), purged};
  if (end > purged->end()) claim.above = claim_cached(purged->above);
  end = round_up(end, ahead ? purged->pool->source->commit_step : purged->pool->page_size);
  remove_purged(purged);
  if (end < purged->end())
    if (Block* rest = split_at(purged, end); rest->state == State::Purged) insert_purged(rest);
  purged->state = State::InTransit;
  return claim;
}

// Under the lock: the claim's pages start to count. Gives it as one block, which is in no bin.
inline Block* join_claim(const Claim& claim) {
  for (Block* b : {claim.below, claim.gap, claim.above})
    if (b) nodes.before_change(b);
  count_pages(claim.gap, true);
  claim.gap->state = State::Claimed;
  if (claim.above) absorb_above(claim.gap);
  if (claim.below) absorb_above(claim.below);
  return claim.below ? claim.below : claim.gap;
}

// Commits the claim's gap if the job has room for it, and otherwise undoes the claim.
inline bool commit_claim(const Claim& claim, const JobClaim& room, bool keep_zero) {
  if (room && commit_pages(*claim.gap->pool, claim.gap->range(), keep_zero)) return true;
  {
    Lock lock;
    for (Block* b : {claim.below, claim.above})
      if (b) nodes.before_change(b), return_to_cache(b);
  }
  decommit(claim.gap);  // some pages may have been moved in
  return false;
}

// Under the lock: a purged block that fits `size` together with its cached neighbours, or null.
inline Block* find_purged(const Heap& heap, u64 size, u64 page) {
  auto fits = [=](const Block* b) {
    return is(b, State::Purged) && cached_size(b->below) + b->size + cached_size(b->above) >= size;
  };
  if (Block* large = heap.cached.large(); large && fits(large->above)) return large->above;
  // A hole that was purged has lost the pages at its ends to its neighbours.
  for (u64 least : {minus(size, 2 * page), minus(size, page), size})
    if (Block* b = heap.unused.best_fit(least); fits(b)) return b;
  return nullptr;
}

inline Segment reserve_granules(Pool& pool, u64 size, u64 wanted) {
  u64 least = round_up(size, GRANULE);
  return pool.source->reserve(least, std::max(least, round_up(wanted, GRANULE)));
}

// Under the lock: claims room for a request, from a purged block and its cached neighbours.
inline Claim claim_for(Block* purged, const Request& r) {
  Block* first = cached_size(purged->below) ? purged->below : purged;
  u64 end = first->address + r.size, lead = lead_before(first, r);
  if (end + lead <= purged->end()) end += lead;
  // What is committed ahead is no longer known to be zero.
  return claim_up_to(purged, std::max(end, purged->address + 1), !r.wants_fresh);
}

// Blocks merge only within a segment, so one is extended where that can be done. Otherwise a new
// one has room for a few such blocks. Either way the addresses stay in proportion to their use:
// they count against `ulimit -v`, and mlockall makes them resident.
inline Segment reserve_more(Pool& pool, u64 size, u64 end, u64 mapped, bool& extensible) {
  u64 step = round_up(std::max(size + 4 * KiB, std::min(mapped / 8, 64 * MiB)), GRANULE);
  Segment segment = end ? pool.source->extend(end, step) : Segment{};
  if (!segment.size) segment = pool.source->extend(0, step);
  if ((extensible = segment.size)) return segment;
  return reserve_granules(pool, size, std::max(std::min(mapped, GiB), 4 * std::min(size, GiB)));
}

// Under the lock: the purged block that a request should grow into, or null if its segment had
// better be extended first.
inline Block* choose_purged(Pool& pool, const Request& r) {
  Heap& heap = pool.heaps[r.size_class];
  Block* fit = find_cached(pool, r.size_class, r.size);
  Block* purged =
      fit && needs_pages_for_lead(fit, r) ? fit->above : find_purged(heap, r.size, pool.page_size);
  if (!purged || purged != heap.top) return purged;
  Block* first = cached_size(purged->below) ? purged->below : purged;
  return first->address + lead_before(first, r) + r.size <= purged->end() ? purged : nullptr;
}

// An empty claim if the source refuses.
inline Claim find_room(Pool& pool, const Request& r) {
  Heap& heap = pool.heaps[r.size_class];
  u64 end, mapped;
  {
    LockWithNodes lock;
    if (!lock) return {};
    if (Block* purged = choose_purged(pool, r)) return claim_for(purged, r);
    end = heap.top ? heap.top->end() : 0, mapped = pool.mapped;
  }
  bool extensible;
  Segment segment = reserve_more(pool, r.size, end, mapped, extensible);
  if (LockWithNodes lock; lock) {
    if (!segment.size) {  // a fit with no lead will do, then
      Block* purged = find_purged(heap, r.size, pool.page_size);
      return purged ? claim_for(purged, r) : Claim{};
    }
    Block* purged = add_segment(pool, segment, r.size_class);
    if (extensible && heap.top && heap.top->end() == purged->address)
      purged->below = heap.top, heap.top->above = purged;
    if (extensible) heap.top = purged;
    return claim_for(return_purged(purged), r);
  }
  if (segment.size) pool.source->release(segment, nullptr);
  return {};
}

// Null if a limit or the source refuses.
DM_SLOW_PATH Block* grow_by_pages(Pool& pool, Request& r) {
  Claim claim = find_room(pool, r);
  if (!claim.gap) return nullptr;
  JobClaim room(pool, claim.gap->size);
  if (!commit_claim(claim, room, r.wants_fresh)) return nullptr;
  if (r.wants_fresh) r.fresh = claim.gap->range();
  LockWithNodes lock;
  Block* b = return_to_cache(join_claim(claim));
  // Limits are weighed at the last step, so a failure on the way leaves nothing to undo.
  return lock && admits(pool, r) ? hand_out(b, r) : nullptr;
}

}  // namespace dm
