#include "pool/slabs.hpp"

namespace dm {

void Slabs::add(Lock& lock, Block* b) {
  before_change(lock, b);
  set_state(lock, b, State::Slab);
  unfilled(Slab::of(b).slot_size, Slab::of(b).observed).push_front(b);
}

bool Slabs::prepare(Block* b, u64 slot_size, bool observed) {
  if (!hooked_blocks.find_or_add(b->address) || !hooked_blocks.find_or_add(b->end() - 1))
    return false;
  unpoison(b->range());
  Slab* slab = new (pointer(b->address)) Slab(b->size, slot_size, observed);
  if (b->pool->poisons) poison({slab->address(0), b->end()});
  index(b, b);
  return true;
}

void Slabs::dissolve(Lock& lock, Block* b) {
  index(b, nullptr);
  return_to_cache(lock, b);
}

void Slabs::release_empty(Pool& pool) {
  for (auto& lists : unfilled_)
    for (Blocks& list : lists) {
      Lock lock(pool);
      if (Block* b = list.first; b && !Slab::of(b).used) {
        before_change(lock, b);
        list.remove(b);
        dissolve(lock, b);
      }
    }
}

void Slabs::index(const Block* b, Block* value) {
  for (u64 at = b->address; at < b->end(); at += KiB)
    if (auto* entry = hooked_blocks.find(at)) entry->store(value, std::memory_order_release);
}

}  // namespace dm
