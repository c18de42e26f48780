// Host addresses outside any pool, whose pages come and go: the AddressRange of `cpu` and `sim`.
#pragma once

#include "os/range_set.hpp"
#include "pool/host_pages.hpp"

namespace dm {

// A write where it has no pages faults. So does a read, unless its holes are readable. One thread
// at a time may change it. Ranges are whole pages, by address.
class HostReservation {
 public:
  HostReservation(HugePages huge_pages, u64 size, bool readable_holes);
  ~HostReservation();

  // Empty if the system has refused the addresses.
  Range range() const { return range_; }
  const RangeSet& committed() const { return committed_; }

  // False if the system refuses.
  bool commit(Range pages);
  // Given all of its range, it leaves no hole readable until the next commit.
  void decommit(Range pages);

 private:
  bool renew(Range pages, int access);
  void note_open(Range pages, bool open);

  HostPages pages_;
  const int hole_access_;
  Range range_;
  bool is_shut_ = true;  // nothing can be read
  RangeSet committed_;
  RangeSet open_;  // writable. Past MOST_RUNS it has holes in it too.
};

}  // namespace dm
