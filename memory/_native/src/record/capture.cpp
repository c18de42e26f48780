#include "record/capture.hpp"

#include "os/fork.hpp"

namespace dm {

static Mutex capture_mutex;  // one capture at a time
static ForkHandlers fork_handlers(
    ForkStage::Capture, [] { capture_mutex.lock(); }, [](bool) { capture_mutex.unlock(); });

Capture::Capture(const std::vector<Ledger*>& ledgers, Ring* ring, bool stop) : ledgers_(ledgers) {
  std::lock_guard<Mutex> held(capture_mutex);
  if (ring) events_.emplace(ring->capacity);
  while (!begin_if_room(ring, stop)) blocks_.emplace(room_);
  if (ring) copy_events(*ring);  // first, since a full ring is about to overwrite them
  for (Ledger* ledger : ledgers_) copy_blocks(*ledger);
  block_count = copied_;
  order_blocks();
}

Capture::~Capture() {
  for (u64 i = 0; i < block_count; ++i) destroy_references(block(i).charge);
  for (u64 i = 0; i < event_count; ++i) destroy_references(event(i).charge);
}

bool Capture::begin_if_room(Ring* ring, bool stop) {
  AllLocks all;
  u64 most = 0;  // the nodes, and for each slot in a slab, itself and the gap before it
  for (const Ledger* each : ledgers_)
    most += each->nodes.in_use() + 2 * (each->allocations - each->frees);
  if (!blocks_ || most > room_) {
    room_ = 2 * most;
    return false;
  }
  for (Ledger* ledger : ledgers_) ledger->nodes.start_reading(this);
  if (!ring) return true;
  EventsLock held(events_mutex);
  if (stop) remove_from_rings(held, ring);
  dropped = minus(ring->total, ring->capacity);
  event_count = ring->total - dropped;
  ring->uncopied = {dropped, ring->total};
  ring->copies = &(*events_)[0];
  return true;
}

void Capture::copy_events(Ring& ring) {
  for (bool more = true; more; events_mutex.unlock_for_others()) {
    events_mutex.lock();
    for (u64 done = 0; more && done < STEP; ++done) more = ring.copy_next();
  }
}

void Capture::copy_blocks(Ledger& ledger) {
  Lock lock(ledger);
  for (u64 done = 1, before = copied_; ledger.nodes.read_next(); ++done) {
    if (done % STEP && copied_ <= before + STEP) continue;
    lock.let_others_in();
    before = copied_;
  }
}

void Capture::read(const Block* b) {
  if (!is_committed(b)) return;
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

void Capture::add(const Block* b, Range range, const Charge& charge) {
  if (!range.size()) return;
  const Pool& pool = *b->pool;
  add_references(charge);
  (*blocks_)[copied_++] = {&pool,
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

void Capture::order_blocks() {
  BlockCopy* all = &(*blocks_)[0];
  std::sort(all, all + block_count, [](const BlockCopy& a, const BlockCopy& b) {
    return std::tie(a.pool, a.address) < std::tie(b.pool, b.address);
  });
  for (u64 i = 0; i < block_count; ++i)  // after a purged range a new run of pages begins
    if (!i || all[i].pool != all[i - 1].pool ||
        all[i].address != all[i - 1].address + all[i - 1].size)
      all[i].starts_segment = true;
}

}  // namespace dm
