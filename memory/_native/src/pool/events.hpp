// The events that a pool tells its sink of, and the charges that go with them.
#pragma once

#include "pool/host_pages.hpp"
#include "pool/pool.hpp"

namespace dm {

// A journal stores these numbers, so they never change.
enum class Action : int {
  Alloc = 1,
  Free,  // requested and completed at once
  FreeRequested,
  FreeCompleted,
  // To a trace a segment is a run of committed pages, as torch's expandable segments are.
  SegmentAlloc,
  SegmentFree,
  SegmentMap,    // pages beside others
  SegmentUnmap,  // likewise
  Refusal,       // `address` holds the free bytes of the device
  // What the census has found. The stack has a role and a module, and no frames.
  Label,     // of the block at `address`
  Mapped,    // a parameter that lies in no block of ours
  Unmapped,  // it is gone
  Step,      // of an optimizer
  Cause,     // of the refusal before it: `address` is the limit or 0, and the size a RefusalCause
};

enum class RefusalCause { Limit, TagLimit, JobLimit, Fragmentation, Device };

struct Event {
  Action action;
  int ledger;
  u64 address, stream, time_ns;  // the sink sets the time
  Charge charge;                 // for a segment, its size alone
};

inline bool is_recording() { return process.listeners.load(std::memory_order_relaxed); }

inline void emit(Lock& lock, Action action, const Pool& pool, u64 address, const Charge& charge) {
  if (DM_OBSERVED(is_recording()))
    process.sink->take(lock, {action, int(pool.ledger->id), address, pool.label, 0, charge});
}

// An admitted charge starts to count. Whoever keeps it now holds its references.
inline void count_allocation(Lock& lock, Pool& pool, u64 address, const Charge& charge) {
  pool.ledger->add_charge(charge);
  if (!DM_OBSERVED(address_of(charge.stack) | address_of(charge.tags) | is_recording())) return;
  add_references(charge);
  emit(lock, Action::Alloc, pool, address, charge);
}

inline void count_free(Lock& lock, Pool& pool, u64 address, const Charge& charge) {
  pool.ledger->remove_charge(charge);
  if (!DM_OBSERVED(address_of(charge.stack) | address_of(charge.tags) | is_recording())) return;
  emit(lock, Action::Free, pool, address, charge);
  drop_references(lock, charge);
}

// `change` may wrap round, to subtract.
inline void count_in_job(const Block* b, u64 change) {
  if (!b->pool->counts_in_job()) return;
  Backing backing = b->pool->ledger->memory == Memory::Shared ? SHARED_PAGES
                    : HostPages::holds(b->address)            ? HOST_PAGES
                                                              : OTHER_PRIVATE;
  for (HostFigures** each = process.host_figures; *each; ++each)
    (*each)->committed[backing] += change;
}

// The caller then gives the block a state that is committed, or one that is not.
inline void count_pages(Lock& lock, const Block* b, bool committed) {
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
  emit(lock, neighbours ? beside : alone, *b->pool, b->address, {b->size, nullptr, nullptr});
}

}  // namespace dm
