// Free blocks by size.
#pragma once

#include "pool/block.hpp"

namespace dm {

// Sizes below 4 KiB have a bin each, and every power of two above has 32. A search looks at a few
// blocks in two bins, so it costs the same for any number of blocks and fits to within 1/32.
class Bins {
 public:
  static constexpr int LOOK_AT = 16;

  void insert(Block* b) {
    unsigned bin = bin_of(b->size);
    bins_[bin].push_front(b);
    filled_[bin / 64] |= u64{1} << (bin % 64);
    groups_ |= u64{1} << (bin / 64);
    ++count_;
  }

  void remove(Block* b) {
    unsigned bin = bin_of(b->size);
    bins_[bin].remove(b);
    --count_;
    if (bins_[bin].first) return;
    filled_[bin / 64] &= ~(u64{1} << (bin % 64));
    if (!filled_[bin / 64]) groups_ &= ~(u64{1} << (bin / 64));
  }

  // Among equals it takes the last freed, which is warm, or with `lowest` the one that packs best.
  Block* best_fit(u64 size, bool lowest = false) const {
    unsigned bin = bin_of(size);
    Block* found = best_in(bin, size, lowest);  // it also holds blocks that are slightly too small
    return found ? found : best_in(filled_from(bin + 1), size, lowest);
  }

  // A block from the bin of the largest, or null.
  Block* large() const {
    if (!groups_) return nullptr;
    unsigned group = 63 - __builtin_clzll(groups_);
    return bins_[group * 64 + 63 - __builtin_clzll(filled_[group])].first;
  }

  // Makes the next `best_fit` look at other blocks of the request's own bin. False if it has none.
  bool rotate(u64 size) {
    Blocks& bin = bins_[bin_of(size)];
    Block* b = bin.first;
    for (int seen = 0; b && seen < LOOK_AT; ++seen) b = bin.after(b);
    if (b) bin.first = b;
    return b;
  }

  bool has(const Block* wanted) const {
    const Blocks& bin = bins_[bin_of(wanted->size)];
    Block* b = bin.first;
    while (b && b != wanted) b = bin.after(b);
    return b;
  }

  u64 count() const { return count_; }

 private:
  // The last bin stays empty, and the one before it takes all sizes from about 32 TiB.
  static constexpr unsigned GROUPS = 18, NONE = GROUPS * 64 - 1;

  static unsigned bin_of(u64 size) {
    u64 units = size / 64;
    unsigned shift = 58 - __builtin_clzll(units | 32);
    return std::min(shift * 32 + unsigned(units >> shift), NONE - 1);
  }

  unsigned filled_from(unsigned bin) const {
    unsigned group = bin / 64;
    u64 bits = filled_[group] & (~u64{0} << (bin % 64));
    if (!bits) {
      u64 higher = groups_ & (~u64{1} << group);
      if (!higher) return NONE;
      group = __builtin_ctzll(higher);
      bits = filled_[group];
    }
    return group * 64 + __builtin_ctzll(bits);
  }

  Block* best_in(unsigned bin, u64 size, bool lowest) const {
    Block *best = nullptr, *b = bins_[bin].first;
    for (int seen = 0; b && seen < LOOK_AT; ++seen, b = bins_[bin].after(b)) {
      if (b->size < size) continue;
      if (!best || b->size < best->size + (lowest && b->address < best->address)) best = b;
      if (!lowest && (b->size == size || bin < 64)) break;
    }
    return best;
  }

  u64 groups_ = 0, count_ = 0;
  u64 filled_[GROUPS] = {};
  Blocks bins_[GROUPS * 64];
};

}  // namespace dm
