// A set of addresses, kept as runs that neither touch nor overlap.
#pragma once

#include <map>
#include <vector>

#include "os/numbers.hpp"

namespace dm {

class RangeSet {
 public:
  void add(Range range);
  void remove(Range range);

  // The parts of a range that are in the set, and those that are not, from the lowest.
  std::vector<Range> within(Range range) const;
  std::vector<Range> gaps(Range range) const;
  u64 size_within(Range range) const;

  // The end of the last run that begins below an address, or 0.
  u64 end_below(u64 address) const;
  // The start of the first run that begins at an address or above, or 0.
  u64 start_from(u64 address) const;

  u64 size() const { return size_; }
  u64 count() const { return runs_.size(); }

 private:
  using Runs = std::map<u64, u64>;  // each end, by its start

  Runs::const_iterator first_ending_above(u64 address) const;

  Runs runs_;
  u64 size_ = 0;
};

}  // namespace dm
