// The event stream, the rings that record it, and the charges that go with its events.
#pragma once

#include "host_pages.hpp"
#include "pool.hpp"

namespace dm {

enum class Action : int {
  Alloc,
  Free,  // requested and completed at once
  FreeRequested,
  FreeCompleted,
  // To a trace a segment is a run of committed pages, as torch's expandable segments are.
  SegmentAlloc,
  SegmentFree,
  SegmentMap,    // pages beside others
  SegmentUnmap,  // likewise
  OutOfMemory,   // `address` holds the free bytes of the device
  // What the census has found. The stack has a role and a module, and no frames.
  Label,       // of the block at `address`
  Outside,     // a parameter that lies in no block of ours
  OutsideEnd,  // it is gone
  Step,        // of an optimizer
};

struct Event {
  Action action;
  int ledger;
  u64 address, stream, time_ns;
  Charge charge;  // for a segment, its size alone
};

// The newest `capacity` events. Its memory is touched only as it fills.
struct Ring {
  explicit Ring(u64 capacity) : events(capacity), capacity(capacity) {}

  // After `stop_ring`.
  ~Ring() {
    for (u64 i = 0; i < std::min(total, capacity); ++i) destroy_references(events[i].charge);
  }

  void push(const Event& event) {
    if (total >= capacity) {
      if (uncopied.from == total - capacity) copy_next();
      drop_references(events[position].charge);
    }
    events[position] = event;
    add_references(event.charge);
    if (++position == capacity) position = 0;
    ++total;
  }

  // A capture copies events in steps, oldest first, and `push` helps it to stay ahead.
  bool copy_next() {
    if (!uncopied.size()) return false;
    *copies = events[uncopied.from++ % capacity];
    add_references(copies++->charge);
    return true;
  }

  MappedArray<Event> events;
  const u64 capacity;
  u64 position = 0, total = 0;
  Range uncopied;  // by their numbers
  Event* copies = nullptr;
  Ring* next = nullptr;
};

inline Ring* rings = nullptr;

inline u64 is_recording() {
  return address_of(rings) | journal_epoch.load(std::memory_order_relaxed);
}

DM_SLOW_PATH void broadcast(Action action, const Ledger& ledger, u64 stream, u64 address,
                            const Charge& charge) {
  Event event{action, int(ledger.id), address, stream, nanoseconds_now(), charge};
  for (Ring* ring = rings; ring; ring = ring->next) ring->push(event);
  if (journal_epoch) journal.push(u8(action), event.time_ns, ledger.id, stream, address, charge);
}

inline void emit(Action action, const Pool& pool, u64 address, const Charge& charge) {
  if (DM_OBSERVED(is_recording())) broadcast(action, *pool.ledger, pool.label, address, charge);
}

// An admitted charge starts to count. Whoever keeps it now holds its references.
inline void count_allocation(Pool& pool, u64 address, const Charge& charge) {
  pool.ledger->add_charge(charge);
  if (!DM_OBSERVED(address_of(charge.stack) | address_of(charge.tags) | is_recording())) return;
  add_references(charge);
  emit(Action::Alloc, pool, address, charge);
}

inline void count_free(Pool& pool, u64 address, const Charge& charge) {
  pool.ledger->remove_charge(charge);
  if (!DM_OBSERVED(address_of(charge.stack) | address_of(charge.tags) | is_recording())) return;
  emit(Action::Free, pool, address, charge);
  drop_references(charge);
}

// `change` may wrap round, to subtract.
inline void count_in_job(const Block* b, u64 change) {
  if (!b->pool->counts_in_job()) return;
  Backing backing = b->pool->ledger->memory == Memory::Shared ? SHARED_PAGES
                    : HostPages::holds(b->address)            ? HOST_PAGES
                                                              : OTHER_PRIVATE;
  add_to(own_row.load()->committed[backing], change);
}

// The caller then gives the block a state that is committed, or one that is not.
inline void count_pages(const Block* b, bool committed) {
  Ledger& ledger = *b->pool->ledger;
  int neighbours = is_committed(b->below) + is_committed(b->above);
  if (committed) {
    ledger.reserved.add(b->size);
    ledger.segments += 1 - neighbours;
  } else {
    ledger.reserved.subtract(b->size);
    ledger.segments -= 1 - neighbours;
  }
  count_in_job(b, committed ? b->size : -b->size);
  Action alone = committed ? Action::SegmentAlloc : Action::SegmentFree;
  Action beside = committed ? Action::SegmentMap : Action::SegmentUnmap;
  emit(neighbours ? beside : alone, *b->pool, b->address, {b->size, nullptr, nullptr});
}

inline void remove_from_rings(Ring* ring) {
  Ring** link = &rings;
  while (*link && *link != ring) link = &(*link)->next;
  if (*link) *link = ring->next;
}

// The functions from here on take the lock themselves.

inline void emit_finding(Action action, const Ledger& ledger, u64 address, u64 nbytes,
                         Stack* label) {
  Charge charge{nbytes, nullptr, label};
  if (journal_epoch) journal.introduce(ledger, charge);
  Lock lock;
  broadcast(action, ledger, 0, address, charge);
}

inline void start_ring(Ring* ring) {
  Lock lock;
  ring->next = std::exchange(rings, ring);
}

inline void stop_ring(Ring* ring) {
  Lock lock;
  remove_from_rings(ring);
}

inline u64 dropped_events(const Ring& ring) {
  Lock lock;
  return minus(ring.total, ring.capacity);
}

}  // namespace dm
