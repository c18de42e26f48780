// The page source of the cpu place: private anonymous memory.
#pragma once

#include <functional>

#include "os/address_map.hpp"
#include "pool/page_source.hpp"

namespace dm {

enum class HugePages { Auto, Always, Never };

// Segments are mapped writable from the start, and the kernel gives a page when it is first
// touched. mremap needs its source to lie in one of the kernel's mappings. So whatever splits one
// is done by whole granules, or else marks its granule as SPLIT.
class HostPages final : public PageSource {
 public:
  explicit HostPages(HugePages huge_pages);

  // These two are for a HostReservation, and give addresses that cannot be touched. The first gives
  // 0 on failure.
  u64 map_closed(u64 size) const;
  bool close_afresh(Range range) const;

  // Whether the system gives its ranges huge pages unasked.
  bool all_huge() const { return all_huge_; }

  // Whether an address lies in a range that any such source has mapped.
  static bool holds(u64 address);
  // All those ranges, from the lowest.
  static void for_each_range(const std::function<void(Range)>& visit);
  static void for_each_pool_range(const std::function<void(Range)>& visit);

  Segment reserve(u64 least, u64 wanted) override;

  // Linux fills a gap in the address space from its top. So a new segment is put at the bottom of a
  // wide one, which is found by mapping it for a moment.
  Segment extend(u64 end, u64 size) override;
  bool release(const Segment& segment, Block*) override;

  // MAP_NORESERVE keeps unused address space from being weighed against the machine's memory. A
  // large request must still be weighed, as it would be under malloc.
  bool commit(Range range) override;

  // Whole granules are mapped afresh, which also frees their page tables, drops their advice and
  // lets the kernel merge their mappings again.
  bool decommit(Range range) override;

  void scrub(Range pages) override { reset_attributes(pages, true); }

  bool can_move() const override;

  bool move(Range from, u64 to) override;

  // Advice outlasts the block that asked for it, so it is taken back for one that does not ask.
  void prepare(Range range, bool huge_pages) override;

 private:
  enum Use : u8 { FOR_POOL = 1, FOR_RESERVATION = 2 };
  enum Flag : u8 { ADVISED = 1, MOVED = 2, SPLIT = 4, HOLED = 8 };
  // Each such granule may be a mapping of its own, and Linux allows 65,530 by default.
  static constexpr u64 MOST_MOVED = 16384, MOST_HOLED = 8192;

  static bool system_says(const char* choice);
  static void forbid_huge_pages(Range granules);

  // For granules that one block fills.
  static void allow_huge_pages(Range granules);

  // For a new mapping, or 0.
  u64 adopt(u64 address, u64 size, Use use = FOR_POOL) const;
  void apply_option(Range range) const;
  static void mark(Range granules, u8 use);
  static void for_each_range(u8 uses, const std::function<void(Range)>& visit);
  static u8 flags_of(u64 granule);
  static void clear_flags(Range granules);
  static void set_advice(Range granules, bool wanted);

  // Gives up moving for good, and says whether these pages' bytes arrived all the same.
  bool recover(void* moved, Range from, u64 to);

  const HugePages huge_pages_;
  const bool on_request_, all_huge_;
};

}  // namespace dm
