// A value for every 2^SHIFT bytes of the address space: a radix tree, which needs no lock.
//
// Whoever owns a range of memory owns its entries.
#pragma once

#include <atomic>

#include "os/system.hpp"

namespace dm {

template <typename T, unsigned SHIFT, unsigned LEAF_SHIFT>
class AddressMap {
 public:
  using Entry = std::atomic<T>;

  // Null where nothing was ever put.
  Entry* find(u64 address) const {
    Branch* branch = address >> 48 ? nullptr : root_[address >> BRANCH_SHIFT].load();
    Leaf* leaf = branch ? (*branch)[address % BRANCH_SPAN >> LEAF_SHIFT].load() : nullptr;
    return leaf ? &(*leaf)[address % LEAF_SPAN >> SHIFT] : nullptr;
  }

  // Null if the system has no memory for it.
  Entry* find_or_add(u64 address) {
    Entry* entry = find(address);
    return entry ? entry : add(address);
  }

  // Gives back the memory of a range's entries, which are all empty.
  void shrink(Range range) {
    for (u64 from = range.from, to; from < range.to; from = to) {
      to = std::min(round_down(from, LEAF_SPAN) + LEAF_SPAN, range.to);
      if (Entry* first = find(from)) {
        Range entries{address_of(first), address_of(first + ((to - from) >> SHIFT))};
        discard_pages(entries.inner(SYSTEM_PAGE));
      }
    }
  }

  // Calls `visit(address)` for each entry that is not empty, from the lowest.
  template <typename Visit>
  void for_each(Visit&& visit) const {
    for (u64 base = 0; !(base >> 48); base += BRANCH_SPAN) {
      if (!root_[base >> BRANCH_SHIFT]) continue;
      for (u64 leaf = base; leaf < base + BRANCH_SPAN; leaf += LEAF_SPAN) {
        Entry* first = find(leaf);
        for (u64 i = 0; first && i < LEAF_SPAN >> SHIFT; ++i)
          if (first[i].load(std::memory_order_relaxed)) visit(leaf + (i << SHIFT));
      }
    }
  }

 private:
  static constexpr unsigned BRANCH_SHIFT = 38;
  static constexpr u64 BRANCH_SPAN = u64{1} << BRANCH_SHIFT, LEAF_SPAN = u64{1} << LEAF_SHIFT;
  using Leaf = Entry[LEAF_SPAN >> SHIFT];
  using Branch = std::atomic<Leaf*>[BRANCH_SPAN >> LEAF_SHIFT];

  __attribute__((noinline)) Entry* add(u64 address) {
    Branch* branch = address >> 48 ? nullptr : open(root_[address >> BRANCH_SHIFT]);
    if (branch) open((*branch)[address % BRANCH_SPAN >> LEAF_SHIFT]);
    return find(address);
  }

  template <typename Table>
  static Table* open(std::atomic<Table*>& link) {
    Table *table = link, *none = nullptr;
    if (table || !(table = static_cast<Table*>(map_table(sizeof(Table))))) return table;
    if (!link.compare_exchange_strong(none, table))
      unmap({address_of(table), address_of(table) + sizeof(Table)});
    return link;
  }

  std::atomic<Branch*> root_[u64{1} << (48 - BRANCH_SHIFT)] = {};
};

}  // namespace dm
