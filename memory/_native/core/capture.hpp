// A copy of some places' blocks, and of the events that led to them, as of one instant.
//
// It is made in short steps, while other threads go on: see Nodes::start_reading and Ring::push.
#pragma once

#include <optional>
#include <tuple>

#include "slabs.hpp"

namespace dm {

struct BlockCopy {
  const Pool* pool;  // only to tell pools apart
  u64 address, size, guard, stream;
  Charge charge;  // empty unless the block is live or pending
  int ledger;
  bool starts_segment, small, pending;
};

// One capture at a time. Taken before the pool's lock, and never under it.
inline std::mutex& capture_mutex = *new std::mutex;

class Capture final : NodeReader {
 public:
  // With `stop` the ring records nothing after that instant.
  Capture(const std::vector<Ledger*>& ledgers, Ring* ring, bool stop) : ledgers_(ledgers) {
    std::lock_guard<std::mutex> held(capture_mutex);
    if (ring) events_.emplace(ring->capacity);
    while (!copy_if_room(ring, stop)) blocks_.emplace(room_);
    order_blocks();
  }

  ~Capture() {
    for (u64 i = 0; i < block_count; ++i) destroy_references(block(i).charge);
    for (u64 i = 0; i < event_count; ++i) destroy_references(event(i).charge);
  }

  // A joined block has the requested bytes of all its parts, and the owner of the first.
  void join_small_blocks(u64 most) {
    for (u64 size = 4 * KiB; block_count > most && size <= GiB; size *= 4) {
      u64 kept = 0;
      for (u64 i = 0; i < block_count; ++i) {
        BlockCopy &next = (*blocks_)[i], &last = (*blocks_)[minus(kept, 1)];
        if (next.starts_segment || last.size + next.size > size) {
          (*blocks_)[kept++] = next;
          continue;
        }
        if (!last.charge.nbytes) std::swap(last.charge, next.charge);
        last.size += next.size, last.charge.nbytes += next.charge.nbytes;
        destroy_references(next.charge);
      }
      block_count = kept;
    }
  }

  // By segment, and in each by address.
  const BlockCopy& block(u64 i) const { return (*blocks_)[i]; }
  const Event& event(u64 i) const { return (*events_)[i]; }

  u64 block_count = 0, event_count = 0, dropped = 0;

 private:
  static constexpr u64 STEP = 64;

  bool copy_if_room(Ring* ring, bool stop) {
    Lock lock;
    u64 most = nodes.in_use();  // and for each slot in a slab, itself and the gap before it
    for (const Ledger* ledger : ledgers_) most += 2 * (ledger->allocations - ledger->frees);
    if (!blocks_ || most > room_) return room_ = 2 * most, false;
    nodes.start_reading(this);
    if (ring) {
      if (stop) remove_from_rings(ring);
      dropped = minus(ring->total, ring->capacity);
      event_count = ring->total - dropped;
      ring->uncopied = {dropped, ring->total};
      ring->copies = &(*events_)[0];
    }
    // The events come first, since a full ring is about to overwrite them.
    for (u64 done = 1; ring && ring->copy_next(); ++done)
      if (done % STEP == 0) lock.let_others_in();
    for (u64 done = 1, copied = 0; nodes.read_next(); ++done)
      if (done % STEP == 0 || block_count > copied + STEP)
        lock.let_others_in(), copied = block_count;
    return true;
  }

  void read(const Block* b) override {
    if (!is_committed(b) || !std::count(ledgers_.begin(), ledgers_.end(), b->pool->ledger)) return;
    if (b->state != State::Slab)
      return add(b, b->range(), b->state >= State::Pending ? b->use.charge : Charge{});
    Slab& slab = Slab::of(b);
    u64 at = b->address;
    for (unsigned slot = 0; slot < slab.capacity; ++slot) {
      if (slab.is_free(slot)) continue;
      add(b, {at, slab.address(slot)}, {});
      add(b, {slab.address(slot), at = slab.address(slot + 1)}, slab.charge(slot));
    }
    add(b, {at, b->end()}, {});
  }

  void add(const Block* b, Range range, const Charge& charge) {
    if (!range.size()) return;
    const Pool& pool = *b->pool;
    add_references(charge);
    (*blocks_)[block_count++] = {&pool,
                                 range.from,
                                 range.size(),
                                 pool.guard,
                                 pool.label,
                                 charge,
                                 int(pool.ledger->id),
                                 !b->below && range.from == b->address,
                                 b->size_class != LARGE,
                                 b->state == State::Pending};
  }

  void order_blocks() {
    BlockCopy* all = &(*blocks_)[0];
    std::sort(all, all + block_count, [](const BlockCopy& a, const BlockCopy& b) {
      return std::tie(a.pool, a.address) < std::tie(b.pool, b.address);
    });
    for (u64 i = 0; i < block_count; ++i)  // after a purged range a new run of pages begins
      if (!i || all[i].pool != all[i - 1].pool ||
          all[i].address != all[i - 1].address + all[i - 1].size)
        all[i].starts_segment = true;
  }

  const std::vector<Ledger*> ledgers_;
  std::optional<MappedArray<BlockCopy>> blocks_;
  std::optional<MappedArray<Event>> events_;
  u64 room_ = 0;
};

}  // namespace dm
