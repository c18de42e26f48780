// Tiny hooked blocks, as equal slots in a page or a few. A slot costs one byte beside its own,
// where a node would cost more than the block.
#pragma once

#include "pool/purge.hpp"

namespace dm {

constexpr u64 SLOT_STEP = 16, LARGEST_SLOT = KiB - SLOT_STEP;

// The header at the start of a slab. Behind it stands a byte for each slot, by which the slot is
// larger than what was asked for. In an `observed` slab, the tags and stack of each come next.
class Slab {
 public:
  // The fewest pages of which at most a twelfth is wasted.
  static u64 size_for(u64 slot_size, bool observed) {
    u64 size = 4 * KiB;
    while (size < 16 * KiB && (size - sizeof(Slab)) % (slot_size + overhead(observed)) > size / 12)
      size += 4 * KiB;
    return size;
  }

  static Slab& of(const Block* b) { return *static_cast<Slab*>(pointer(b->address)); }

  Slab(u64 size, u64 slot_size, bool observed) : slot_size(slot_size), observed(observed) {
    capacity = (size - sizeof(Slab)) / (slot_size + overhead(observed));
    while (header_size() + u64(capacity) * slot_size > size) --capacity;
    first_ = header_size();
    std::memset(static_cast<void*>(this + 1), 0, first_ - sizeof(Slab));  // no fault under the lock
    for (unsigned slot = 0; slot < capacity; ++slot) free_[slot / 64] |= u64{1} << (slot % 64);
  }

  u64 address(unsigned slot) const { return address_of(this) + first_ + slot * slot_size; }
  unsigned slot_at(u64 address) const {
    return u32(address - address_of(this) - first_) / slot_size;
  }
  bool is_free(unsigned slot) const { return free_[slot / 64] >> (slot % 64) & 1; }

  Charge charge(unsigned slot) {
    Origin origin = observed ? origins()[slot] : Origin{};
    return {u64(slot_size - spare_bytes()[slot]), origin.tags, origin.stack};
  }

  unsigned take(const Charge& charge) {
    unsigned word = 0;
    while (!free_[word]) ++word;
    unsigned slot = word * 64 + __builtin_ctzll(free_[word]);
    free_[word] &= free_[word] - 1;
    ++used;
    spare_bytes()[slot] = slot_size - charge.nbytes;
    if (observed) origins()[slot] = {charge.tags, charge.stack};
    return slot;
  }

  void give_back(unsigned slot) {
    free_[slot / 64] |= u64{1} << (slot % 64);
    --used;
  }

  const u16 slot_size;
  u16 capacity;
  u8 used = 0;
  const bool observed;

 private:
  struct Origin {
    const TagSet* tags;
    Stack* stack;
  };

  static u64 overhead(bool observed) { return 1 + observed * sizeof(Origin); }
  u8* spare_bytes() { return reinterpret_cast<u8*>(this + 1); }
  Origin* origins() { return reinterpret_cast<Origin*>(spare_bytes() + round_up(capacity, 8)); }

  // Slots whose size is a multiple of 64 are thereby aligned to it, as torch needs.
  u64 header_size() const {
    return round_up(sizeof(Slab) + round_up(capacity, 8) + observed * capacity * sizeof(Origin),
                    64);
  }

  u16 first_;
  u64 free_[4] = {};
};

class Slabs {
 public:
  static bool is_observed(const Charge& charge) { return DM_OBSERVED(charge.tags || charge.stack); }

  // Serves an admitted charge. 0 if no slab has room.
  u64 take_slot(Lock& lock, u64 slot_size, const Charge& charge) {
    Blocks& list = unfilled(slot_size, is_observed(charge));
    Block* b = list.first;
    if (!b) return 0;
    before_change(lock, b);
    Slab& slab = Slab::of(b);
    u64 address = slab.address(slab.take(charge));
    if (slab.used == slab.capacity) list.remove(b);
    unpoison({address, address + charge.nbytes});
    b->pool->ledger->used += slot_size;
    count_allocation(lock, *b->pool, address, charge);
    return address;
  }

  // Gives true if the slab went back to the cache. The only one of its kind stays when it is empty.
  bool free_slot(Lock& lock, Block* b, u64 address) {
    before_change(lock, b);
    Slab& slab = Slab::of(b);
    Blocks& list = unfilled(slab.slot_size, slab.observed);
    unsigned slot = slab.slot_at(address);
    b->pool->ledger->used -= slab.slot_size;
    count_free(lock, *b->pool, address, slab.charge(slot));
    if (slab.used == slab.capacity) list.push_back(b);
    DM_ASSERT(!slab.is_free(slot) && slab.address(slot) == address);
    slab.give_back(slot);
    if (b->pool->poisons) poison({address, address + slab.slot_size});
    if (slab.used) return false;
    list.remove(b);
    if (!list.first && !b->pool->closed) {
      list.push_front(b);
      return false;
    }
    dissolve(lock, b);
    return true;
  }

  // For a block that `prepare` has made ready, when no other slab of its kind has room.
  void add(Lock& lock, Block* b);

  // Without the lock: makes a claimed block a slab, and enters it in the index.
  static bool prepare(Block* b, u64 slot_size, bool observed);
  static void dissolve(Lock& lock, Block* b);
  void release_empty(Pool& pool);

 private:
  Blocks& unfilled(u64 slot_size, bool observed) {
    return unfilled_[observed][slot_size / SLOT_STEP];
  }

  static void index(const Block* b, Block* value);

  Blocks unfilled_[2][LARGEST_SLOT / SLOT_STEP + 1];
};

}  // namespace dm
