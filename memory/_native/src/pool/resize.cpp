#include "pool/resize.hpp"

namespace dm {

// Under the lock. A block that shrinks keeps its tags, so that shrinking passes no limit.
static bool admits_resize(const Block* b, Request& r) {
  if (r.charge.nbytes > b->use.charge.nbytes) return admits(*b->pool, r, b->use.charge);
  r.charge.tags = b->use.charge.tags;
  return true;
}

// A block serves the request with `size` of its own bytes and the cached ones
// above.
static Block* resize_within_cache(Lock& lock, Block* b, const Request& r, u64 size) {
  end_use(lock, b);
  if (is(b->above, State::Cached)) {
    remove_cached(lock, b->above);
    absorb_above(lock, b);
  }
  set_state(lock, b, State::Live);
  if (size < b->size) return_to_cache(lock, split_at(lock, b, b->address + size));
  b->pool->ledger->note_need();
  return make_live(lock, b, r.charge);
}

// Null if there is no room above the block, or a limit or the source refuses.
static Block* resize_in_place(Block* b, Request& r) {
  Claim claim;
  bool has_room;
  {
    LockWithNodes lock(b);
    if (!lock || !admits_resize(b, r)) return nullptr;
    // A block that grows keeps the spare bytes that it was given to grow into.
    bool grows = r.charge.nbytes >= b->use.charge.nbytes;
    if (r.size <= b->size) return resize_within_cache(lock, b, r, grows ? b->size : r.size);
    if (r.size_class == LARGE && b->size_class == SMALL) return nullptr;
    if (r.size <= b->size + cached_size(b->above)) return resize_within_cache(lock, b, r, r.size);
    if (!b->pool->has_host_pages()) return nullptr;
    Block* next = cached_size(b->above) ? b->above->above : b->above;
    has_room = is(next, State::GrowthRoom);
    if (!has_room && !is(next, State::Purged)) return nullptr;
    if (b->address + r.size > next->end() + cached_size(next->above)) return nullptr;
    claim = claim_up_to(lock, next, b->address + r.size, false);
  }
  Admission room(*b->pool, claim.gap->size);
  if (!commit_claim(claim, room, false)) return nullptr;
  LockWithNodes lock(b);
  Block* added = join_claim(lock, claim);
  if (!lock || !admits_resize(b, r)) {
    return_to_cache(lock, added);
    return nullptr;
  }
  // Growth room must stay right above its block, so that one takes all of its last page.
  u64 size = has_room ? b->size + added->size : r.size;
  insert_cached(lock, merge_neighbours(lock, added, State::Cached, remove_cached));
  return resize_within_cache(lock, b, r, size);
}

// Puts the first `nbytes` of `from` at `to`, which lies at the same offset in its granule. The
// pages of `whole` are moved where that can be done, and else copied and given back, a granule at
// a time.
static void transfer_pages(Pool& pool, Range from, u64 to, Range whole) {
  u64 shift = to - from.from;
  auto copy = [&](Range part) { copy_sparsely(pool, part, part.from + shift); };
  copy(from.below(whole));
  copy(from.above(whole));
  for (Range part{whole.from, whole.from}; part.to < whole.to;) {
    part = {part.to, std::min(round_down(part.to + GRANULE, GRANULE), whole.to)};
    if (pool.source->move(part, part.from + shift)) continue;
    copy(part);
    pool.source->decommit(part);
  }
}

// Gives a growing block a segment of its own, with growth room. Null if that is refused.
static Block* remap(Block* old, Request& r) {
  Pool& pool = *old->pool;
  if (Lock lock(pool); !admits_resize(old, r)) return nullptr;
  std::optional<Admission> room(std::in_place, pool, minus(r.size, old->size));
  if (!*room) return nullptr;
  u64 offset = old->address % GRANULE;
  Segment segment =
      reserve_granules(pool, offset + r.size, offset + r.size + std::min(r.size, 64 * GiB));
  if (!segment.size) return nullptr;
  Range contents{old->address, old->address + old->use.charge.nbytes};
  Range whole = contents.size() < WORTH_PAGING ? Range{} : contents.inner(pool.page_size);
  u64 address = segment.address + offset;
  Range pages = Range{address, address + r.size}.outer(pool.page_size);
  Range moved = whole.size() ? Range{pages.from, whole.to + address - old->address} : Range{};
  Block *b = nullptr, *parts[3] = {};  // the old block's whole pages, and its two edges
  if ((!pool.hook_caches || hooked_blocks.find_or_add(address)) && pool.source->commit(moved) &&
      commit_pages(pool, moved.size() ? pages.above(moved) : pages, false)) {
    LockWithNodes lock(pool);
    if (lock && admits_resize(old, r)) {
      end_use(lock, old);
      set_state(lock, old, State::Claimed);
      if (whole.size()) {
        Block** edge = parts + 1;
        parts[0] = cut_out(lock, old, whole, [&](Lock&, Block* each) { *edge++ = each; });
        count_pages(lock, parts[0], false);
        set_state(lock, parts[0], State::InTransit);
      } else {
        parts[1] = old;
      }
      b = cut_out(lock, add_segment(lock, pool, segment, LARGE), pages, [&](Lock&, Block* rest) {
        if (rest->address < pages.from)
          insert_purged(lock, rest);
        else
          set_state(lock, rest, State::GrowthRoom);
      });
      count_pages(lock, b, true);
      set_state(lock, b, State::Live);
      b = cut_out(lock, b, {address, pages.to}, insert_cached);
      pool.ledger->note_need();
      make_live(lock, b, r.charge);
    }
  }
  room.reset();
  if (!b) {
    pool.source->release(segment, nullptr);
    return nullptr;
  }
  transfer_pages(pool, contents, address, whole);
  scrub(pool, contents.inner(pool.page_size), contents.size());
  {
    Lock lock(pool);
    for (Block* edge : {parts[1], parts[2]})
      if (edge) {
        before_change(lock, edge);
        return_to_cache(lock, edge);
      }
  }
  if (parts[0]) decommit(parts[0]);
  return b;
}

// Copying a block of moderate size into cached memory is quicker than a new segment.
static bool is_worth_remapping(const Block* b, const Request& r) {
  const Pool& pool = *b->pool;
  if (!pool.has_host_pages() || r.size_class != LARGE) return false;
  Lock lock(pool);
  return b->size > 32 * MiB || !find_cached(pool, LARGE, r.size);
}

Block* resize(Block* b, Request& r) {
  Pool& pool = *b->pool;
  if (!pool.heaps || pool.guard) return nullptr;
  Range dropped{b->address + r.size, b->end()};
  if (dropped.size()) scrub(pool, dropped.inner(SYSTEM_PAGE), dropped.size());
  Block* resized = resize_in_place(b, r);
  if (!resized && is_worth_remapping(b, r)) resized = remap(b, r);
  if (!resized) return nullptr;
  if (r.size_class == LARGE) pool.source->prepare(resized->range(), r.huge_pages);
  tidy_after_free(pool);
  return resized;
}

Block* resize(Block* b, u64 nbytes) {
  Request r(*b->pool, nbytes);
  return resize(b, r);
}

bool resize_adopted(Block* b, u64 size, u64 nbytes, u64 rounding) {
  Pool& pool = *b->pool;
  if (!nbytes) make_pending(b);
  Request r(pool, nbytes);
  Admission room(pool, minus(size, b->size));
  Lock lock(pool);
  Charge old = counted_charge(b), whole{nbytes + rounding, r.charge.tags, nullptr};
  if (!room || (whole.nbytes > old.nbytes && !(r.possible && pool.ledger->admits(whole, old))))
    return false;
  bool recharges = nbytes != (is(b, State::Live) ? b->use.charge.nbytes : 0);
  before_change(lock, b);
  set_rounding(lock, b, 0);
  if (recharges) end_use(lock, b);
  if (u64 change = size - b->size) {  // which wraps round, to subtract
    Action action = size > b->size ? Action::SegmentMap : Action::SegmentUnmap;
    Charge pages{distance(size, b->size), nullptr, nullptr};
    emit(lock, action, pool, b->address + std::min(size, b->size), pages);
    pool.ledger->reserved.add(change);
    pool.mapped += change;
    if (!recharges) pool.ledger->used += change;
    count_in_job(b, change);
    b->size = size;
    b->use.charge.nbytes = std::min(b->use.charge.nbytes, size);
    pool.ledger->note_need();
  }
  if (recharges) make_live(lock, b, r.charge);
  if (nbytes) set_rounding(lock, b, rounding);
  return true;
}

}  // namespace dm
