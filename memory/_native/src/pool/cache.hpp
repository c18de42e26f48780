// Free blocks: best fit, splitting and merging.
//
// It works on address ranges, real or made up. The caller has spare nodes for whatever splits.
#pragma once

#include "pool/events.hpp"

namespace dm {

inline Heap& heap_of(const Block* b) { return b->pool->heaps[b->size_class]; }

// For a block that has nothing above it, and gives that place up.
inline void pass_top(const Block* b, Block* next) {
  if (b->pool->page_size && heap_of(b).top == b) heap_of(b).top = next;
}

// The part of a cached block that could go back to the source.
inline Range purgeable_part(const Block* b) {
  if (u64 page = b->pool->page_size) return b->range().inner(page);
  return b->is_whole_segment() ? b->range() : Range{};
}

inline Bins& cached_bins(const Block* b) {
  return !b->pool->page_size && b->is_whole_segment() ? heap_of(b).unused : heap_of(b).cached;
}

inline void insert_cached(Lock& lock, Block* b) {
  Pool& pool = *b->pool;
  set_state(lock, b, State::Cached);
  cached_bins(b).insert(b);
  if (u64 size = purgeable_part(b).size()) {
    b->freed_at = pool.fences;
    pool.by_age.push_back(b);
    pool.ledger->purgeable += size;
  }
}

inline void remove_cached(Lock& lock, Block* b) {
  DM_ASSERT(b->state == State::Cached);
  before_change(lock, b);
  cached_bins(b).remove(b);
  if (u64 size = purgeable_part(b).size()) {
    b->pool->by_age.remove(b);
    b->pool->ledger->purgeable -= size;
  }
}

inline void insert_purged(Lock& lock, Block* b) {
  set_state(lock, b, State::Purged);
  heap_of(b).unused.insert(b);
}

// For a block that is Purged, or GrowthRoom.
inline void remove_purged(Lock& lock, Block* b) {
  DM_ASSERT(b->state == State::Purged || b->state == State::GrowthRoom);
  before_change(lock, b);
  if (b->state == State::Purged) heap_of(b).unused.remove(b);
}

// A new segment as one block, which is not yet counted.
inline Block* add_segment(Lock& lock, Pool& pool, const Segment& segment, SizeClass size_class) {
  Block* b = lock.ledger.nodes.take();
  b->address = segment.address;
  b->size = segment.size;
  b->below = b->above = nullptr;
  b->pool = &pool;
  b->owner = segment.owner;
  b->state = State::InTransit;
  b->size_class = size_class;
  pool.mapped += segment.size;
  return b;
}

// Takes an uncounted block out of its chain, and so out of the pool.
inline Segment remove_segment(Lock& lock, Block* b) {
  Segment segment{b->address, b->size, b->owner};
  if (b->below) b->below->above = nullptr;
  if (b->above)
    b->above->below = nullptr;
  else
    pass_top(b, b->below);
  b->pool->mapped -= b->size;
  give_back_node(lock, b);
  return segment;
}

// Ends `b`, which is in no bin, at `address`. Gives the rest, in the same state.
inline Block* split_at(Lock& lock, Block* b, u64 address) {
  DM_ASSERT(b->address < address && address < b->end());
  Block* rest = lock.ledger.nodes.take();
  rest->address = address;
  rest->size = b->end() - address;
  rest->below = b;
  rest->above = b->above;
  rest->pool = b->pool;
  rest->owner = b->owner;
  rest->state = b->state;
  rest->size_class = b->size_class;
  if (b->above)
    b->above->below = rest;
  else
    pass_top(b, rest);
  b->above = rest;
  b->size -= rest->size;
  return rest;
}

// Cuts `part` out of `b`, which is in no bin, and gives what lies on either side to `keep`.
template <typename Keep>
inline Block* cut_out(Lock& lock, Block* b, Range part, Keep&& keep) {
  if (part.to < b->end()) keep(lock, split_at(lock, b, part.to));
  if (part.from == b->address) return b;
  Block* middle = split_at(lock, b, part.from);
  keep(lock, b);
  return middle;
}

inline void absorb_above(Lock& lock, Block* b) {
  Block* above = b->above;
  DM_ASSERT(above->address == b->end() && above->pool == b->pool);
  b->size += above->size;
  b->above = above->above;
  if (b->above)
    b->above->below = b;
  else
    pass_top(above, b);
  give_back_node(lock, above);
}

// Joins `b`, which is in no bin, with its neighbours of this state, and takes those out of theirs.
template <typename Remove>
inline Block* merge_neighbours(Lock& lock, Block* b, State state, Remove&& remove) {
  if (is(b->above, state)) {
    remove(lock, b->above);
    absorb_above(lock, b);
  }
  if (is(b->below, state)) {
    remove(lock, b = b->below);
    absorb_above(lock, b);
  }
  return b;
}

// Gives the merged block.
inline Block* return_purged(Lock& lock, Block* b) {
  b = merge_neighbours(lock, b, State::Purged, remove_purged);
  insert_purged(lock, b);
  return b;
}

inline void end_growth_room_above(Lock& lock, Block* b) {
  if (!is(b->above, State::GrowthRoom)) return;
  before_change(lock, b->above);
  return_purged(lock, b->above);
}

// Gives the merged block.
inline Block* return_to_cache(Lock& lock, Block* b) {
  if (b->pool->poisons) poison(b->range());
  end_growth_room_above(lock, b);
  b = merge_neighbours(lock, b, State::Cached, remove_cached);
  insert_cached(lock, b);
  return b;
}

// Makes all of `b`, which is in no bin, serve an admitted charge.
inline Block* make_live(Lock& lock, Block* b, const Charge& charge) {
  set_state(lock, b, State::Live);
  b->use = {charge, {}};
  b->born_at = process.forks;
  if (b->pool->poisons) {
    unpoison(b->range());
    poison({b->address + charge.nbytes, b->end()});
  }
  b->pool->ledger->used += b->size;
  count_allocation(lock, *b->pool, user_address(b), charge);
  return b;
}

// Ends the life of a block that is live or pending. The caller gives it its next state.
inline void end_use(Lock& lock, Block* b) {
  DM_ASSERT(b->state == State::Live || b->state == State::Pending);
  before_change(lock, b);
  b->pool->ledger->used -= b->size;
  if (b->state == State::Live) return count_free(lock, *b->pool, user_address(b), b->use.charge);
  emit(lock, Action::FreeCompleted, *b->pool, user_address(b), b->use.charge);
  drop_references(lock, b->use.charge);
}

// The bytes to skip at the start of free space `b`, so that blocks of a round size do not all begin
// on the same cache sets.
inline u64 lead_before(const Block* b, const Request& r) {
  if (r.size < 4 * KiB || r.size_class == SLABS || !b->pool->staggers) return 0;
  bool has_rivals = b->pool->ledger->used >= r.size;
  if (!b->below) return has_rivals ? 64 * hash_bits(b->address / GRANULE, 6) : 0;
  if (b->below->size % KiB) return 0;
  // An odd number of lines goes through all sets, and 17 also keeps an operator's stores from
  // aliasing the loads just after them.
  return r.size < 64 * KiB ? 64 : 17 * 64;
}

// Serves an admitted request from the low end of a cached block.
inline Block* hand_out(Lock& lock, Block* b, const Request& r) {
  remove_cached(lock, b);
  u64 lead = lead_before(b, r), from = b->address + (r.size + lead <= b->size ? lead : 0);
  b = cut_out(lock, b, {from, from + r.size}, insert_cached);
  b->pool->ledger->note_need();
  if (r.size_class != SLABS) return make_live(lock, b, r.charge);
  set_state(lock, b, State::Claimed);  // until its header has been written
  return b;
}

inline Block* find_cached(const Pool& pool, SizeClass size_class, u64 size) {
  const Heap& heap = pool.heaps[size_class];
  if (pool.page_size) return heap.cached.best_fit(size);
  Block *gap = heap.cached.best_fit(size, true), *whole = heap.unused.best_fit(size, true);
  return !gap || (whole && whole->size < gap->size) ? whole : gap;
}

// A run of equal blocks reads fastest at one even stride, which the processor can predict. So a
// fit with no room for its lead is extended first, if pages can be committed above it.
inline bool needs_pages_for_lead(const Block* b, const Request& r) {
  return b->size < r.size + 4 * KiB && (is(b->above, State::Purged) || b == heap_of(b).top) &&
         b->size < r.size + lead_before(b, r);
}

// One block that lives long keeps its whole segment. So a far larger segment is left whole, unless
// the request's size keeps coming, and would otherwise cost a new segment each time.
inline bool would_pin_segment(const Block* b, const Request& r) {
  return !b->pool->page_size && b->is_whole_segment() && b->size > 32 * MiB &&
         b->size / 8 > r.size && !b->pool->has_grown_for(r.size);
}

// Serves an admitted request from the best fit, or gives null.
inline Block* take_cached(Lock& lock, Pool& pool, const Request& r) {
  Block* b = find_cached(pool, r.size_class, r.size);
  return b && !needs_pages_for_lead(b, r) && !would_pin_segment(b, r) ? hand_out(lock, b, r)
                                                                      : nullptr;
}

}  // namespace dm
