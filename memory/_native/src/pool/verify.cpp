#include "pool/verify.hpp"

namespace dm {

static const char* fault_in(const Block* b) {
  if (!b->size) return "a block is empty";
  if (b->below && b->below->above != b) return "a block's neighbour does not lead back to it";
  if (b->state >= State::Pending && b->use.charge.nbytes > b->size) return "a block is too small";
  const Block* above = b->above;
  if (!above) return nullptr;
  if (above->address != b->end() || above->below != b) return "a segment has a gap or an overlap";
  if (above->pool != b->pool || above->size_class != b->size_class) return "a segment is mixed";
  if (above->state == b->state && (b->state == State::Cached || b->state == State::Purged))
    return "free neighbours are not merged";
  return nullptr;
}

const char* verify(Ledger& ledger) {
  const char* fault = nullptr;
  u64 reserved = 0, segments = 0, purgeable = 0, releasing = 0, thread_cached = 0, used = 0,
      allocated = 0, rounding = 0;
  Lock lock(ledger);
  ledger.nodes.for_each([&](Block* b) {
    if (!fault) fault = fault_in(b);
    if (is(b, State::Cached) && !cached_bins(b).has(b)) fault = "a cached block is not in its bin";
    if (is(b, State::Purged) && !heap_of(b).unused.has(b))
      fault = "a purged block is not in its bin";
    if (is_committed(b)) reserved += b->size;
    if (is_committed(b) && !is_committed(b->below)) ++segments;
    if (is(b, State::Cached)) purgeable += purgeable_part(b).size();
    if (is(b, State::Releasing)) releasing += b->size;
    if (is(b, State::ThreadCached)) thread_cached += b->size;
    if (b->state >= State::Pending) used += b->size;
    if (is(b, State::Live)) allocated += b->use.charge.nbytes;
    if (is(b, State::Live)) rounding += counted_charge(b).nbytes - b->use.charge.nbytes;
    if (!is(b, State::Slab)) return;
    Slab& slab = Slab::of(b);
    used += slab.used * slab.slot_size;
    for (unsigned slot = 0; slot < slab.capacity; ++slot)
      if (!slab.is_free(slot)) allocated += slab.charge(slot).nbytes;
  });
  if (fault) return fault;
  if (reserved != ledger.reserved.current) return "`reserved` is not the committed blocks' sum";
  if (segments != ledger.segments) return "`segments` is not the number of committed runs";
  if (purgeable != ledger.purgeable) return "`purgeable` is not the cached pages' sum";
  if (releasing != ledger.releasing) return "`releasing` is not those blocks' sum";
  if (thread_cached != ledger.thread_cached) return "`thread_cached` is not those blocks' sum";
  if (rounding != ledger.rounding) return "`rounding` is not the live blocks' sum";
  if (used != ledger.used) return "`used` is not the live and pending blocks' sum";
  return allocated == ledger.allocated.current ? nullptr
                                               : "`allocated` is not the live blocks' sum";
}

}  // namespace dm
