// The page source of the cpu place: private anonymous memory.
#pragma once

#include "address_map.hpp"
#include "page_source.hpp"

namespace dm {

enum class HugePages { Auto, Always, Never };

// Segments are mapped writable from the start, and the kernel gives a page when it is first
// touched. mremap needs its source to lie in one of the kernel's mappings. So whatever splits one
// is done by whole granules, or else marks its granule as SPLIT.
class HostPages final : public PageSource {
 public:
  explicit HostPages(HugePages huge_pages)
      : PageSource(SYSTEM_PAGE, true),
        huge_pages_(huge_pages),
        // Where the system gives huge pages to all, or to none, asking would change nothing.
        on_request_(huge_pages == HugePages::Auto && system_says("[madvise]")),
        all_huge_(huge_pages == HugePages::Always ||
                  (huge_pages == HugePages::Auto && system_says("[always]"))) {
    pages_on_demand = true;
  }

  // These three are for a range outside any pool, and work by whole granules. It can be used only
  // where it has been opened, and closing drops the pages.

  // Gives 0 on failure.
  u64 map_closed(u64 size) const {
    return adopt(map_aligned(size, MAP_NORESERVE, PROT_NONE), size);
  }

  bool open(Range range) const {
    return !range.size() || !mprotect(pointer(range.from), range.size(), READ_WRITE);
  }

  void close(Range range) {
    if (!range.size()) return;
    if (map_anonymous(range.size(), MAP_FIXED | MAP_NORESERVE, range.from, PROT_NONE)) {
      clear_flags(range);
      return apply_option(range);
    }
    mprotect(pointer(range.from), range.size(), PROT_NONE);
    madvise(pointer(range.from), range.size(), MADV_DONTNEED);
  }

  // Whether an address lies in a range that any such source has mapped.
  static bool holds(u64 address) {
    auto* entry = mapped_.find(address);
    return entry && *entry;
  }

  Segment reserve(u64 least, u64 wanted) override {
    if (!commit({0, least})) return {};  // before the cache is given up for it
    for (u64 size : {address_space_is_free() ? wanted : least, least})
      if (u64 address = adopt(map_aligned(size, MAP_NORESERVE), size)) return {address, size};
    return {};
  }

  // Linux fills a gap in the address space from its top. So a new segment is put at the bottom of a
  // wide one, which is found by mapping it for a moment.
  Segment extend(u64 end, u64 size) override {
    constexpr u64 GAP = 64 * GiB;
    if (size > UNLIMITED / 2 || !address_space_is_free() || !commit({0, size})) return {};
    u64 address = end ? map_anonymous(size, MAP_NORESERVE, end)
                      : map_aligned(size + GAP, MAP_NORESERVE, PROT_NONE);
    if (!address) return {};
    Range range{address, address + size};
    if (!end) unmap({range.to, range.to + GAP});
    if (end ? address == end : open(range)) return {adopt(address, size), size};
    unmap(range);
    return {};
  }

  bool release(const Segment& segment, Block*) override {
    clear_flags(segment.range());
    mark(segment.range(), false);
    unmap(segment.range());
    return true;
  }

  // MAP_NORESERVE keeps unused address space from being weighed against the machine's memory. A
  // large request must still be weighed, as it would be under malloc.
  bool commit(Range range) override {
    if (range.size() < 256 * MiB || !address_space_is_free()) return true;
    u64 probe = map_anonymous(range.size(), 0);
    if (probe) unmap({probe, probe + range.size()});
    return probe;
  }

  // Whole granules are mapped afresh, which also frees their page tables, drops their advice and
  // lets the kernel merge their mappings again.
  bool decommit(Range range) override {
    Range whole = range.inner(GRANULE);
    if (whole.size() && map_anonymous(whole.size(), MAP_FIXED | MAP_NORESERVE, whole.from)) {
      clear_flags(whole);
      apply_option(whole);
    } else {
      whole = {};
    }
    for (Range edge : {range.below(whole), range.above(whole)}) {
      if (!edge.size()) continue;
      // Or khugepaged would fill the hole again.
      all_huge_ ? forbid_huge_pages(edge.outer(GRANULE)) : set_advice(edge.outer(GRANULE), false);
      discard_pages(edge);
    }
    return true;
  }

  void scrub(Range pages) override { reset_attributes(pages, true); }

  bool can_move() const override { return movable_ && moved_granules_ < MOST_MOVED; }

  bool move([[maybe_unused]] Range from, [[maybe_unused]] u64 to) override {
#ifdef __linux__
    auto* flags = granules_.find_or_add(to);
    if (!flags || !can_move() || (flags_of(from.from) & SPLIT)) return false;
    // Leaving the source mapped keeps another thread's mmap out of the segment.
    constexpr int DONTUNMAP = 4;  // Linux 5.7; older C libraries lack the name
    u64 size = from.size();
    void* moved = mremap(pointer(from.from), size, size, MREMAP_MAYMOVE | MREMAP_FIXED | DONTUNMAP,
                         pointer(to));
    if (moved != pointer(to)) return recover(moved, from, to);
    u8 before = size == GRANULE ? flags->exchange(MOVED) : flags->fetch_or(MOVED | SPLIT);
    if (!(before & MOVED)) ++moved_granules_;
    if (size == GRANULE && before & HOLED) --holed_granules_;
    if (flags_of(from.from) & ADVISED) advise_huge_pages({to, to + size}, false);
    return true;
#else
    return false;
#endif
  }

  // Advice outlasts the block that asked for it, so it is taken back for one that does not ask.
  void prepare(Range range, bool huge_pages) override {
    if (all_huge_ && holed_granules_) allow_huge_pages(range.inner(GRANULE));
    if (!on_request_) return;
    if (huge_pages)
      set_advice(range.inner(GRANULE), true);
    else if (advised_granules_.load(std::memory_order_relaxed))
      set_advice(range.outer(GRANULE), false);
  }

 private:
  enum Flag : u8 { ADVISED = 1, MOVED = 2, SPLIT = 4, HOLED = 8 };
  // Each such granule may be a mapping of its own, and Linux allows 65,530 by default.
  static constexpr u64 MOST_MOVED = 16384, MOST_HOLED = 8192;

  static bool system_says(const char* choice) {
    return std::strstr(FileText<>("/sys/kernel/mm/transparent_hugepage/enabled").text, choice);
  }

  static void forbid_huge_pages(Range granules) {
    for (u64 at = granules.from; at < granules.to && holed_granules_ < MOST_HOLED; at += GRANULE) {
      auto* flags = granules_.find_or_add(at);
      if (flags && !(flags->fetch_or(HOLED) & HOLED)) ++holed_granules_;
      advise_huge_pages({at, at + GRANULE}, false);
    }
  }

  // For granules that one block fills.
  static void allow_huge_pages(Range granules) {
    for (u64 at = granules.from; at < granules.to; at += GRANULE) {
      if (!(flags_of(at) & HOLED)) continue;
      granules_.find(at)->fetch_and(~HOLED);
      --holed_granules_;
      advise_huge_pages({at, at + GRANULE}, true);
    }
  }

  // For a new mapping, or 0.
  u64 adopt(u64 address, u64 size) const {
    if (!address) return 0;
    apply_option({address, address + size});
    mark({address, address + size}, true);
    return address;
  }

  void apply_option(Range range) const {
    if (huge_pages_ != HugePages::Auto) advise_huge_pages(range, huge_pages_ == HugePages::Always);
  }

  static void mark(Range granules, bool mapped) {
    for (u64 at = granules.from; at < granules.to; at += GRANULE)
      if (auto* entry = mapped_.find_or_add(at)) entry->store(mapped, std::memory_order_relaxed);
  }

  static u8 flags_of(u64 granule) {
    auto* flags = granules_.find(granule);
    return flags ? flags->load() : 0;
  }

  static void clear_flags(Range granules) {
    for (u64 at = granules.from;
         at < granules.to && advised_granules_ + moved_granules_ + holed_granules_; at += GRANULE) {
      u8 flags = flags_of(at) ? granules_.find(at)->exchange(0) : 0;
      if (flags & ADVISED) --advised_granules_;
      if (flags & MOVED) --moved_granules_;
      if (flags & HOLED) --holed_granules_;
    }
  }

  static void set_advice(Range granules, bool wanted) {
    Range changed;
    for (u64 at = granules.from; at < granules.to; at += GRANULE) {
      if (bool(flags_of(at) & ADVISED) == wanted) continue;
      auto* flags = granules_.find_or_add(at);
      if (!flags) break;
      // A neighbour in the same granule may be taking the advice back too.
      u8 before = wanted ? flags->fetch_or(ADVISED) : flags->fetch_and(~ADVISED);
      if (bool(before & ADVISED) != wanted) advised_granules_ += wanted ? 1 : -1;
      changed = {changed.size() ? changed.from : at, at + GRANULE};
    }
    if (changed.size()) advise_huge_pages(changed, wanted);
  }

#ifdef __linux__
  // Gives up moving for good, and says whether these pages' bytes arrived all the same.
  bool recover(void* moved, Range from, u64 to) {
    u64 size = from.size();
    movable_ = false;
    // The kernel may have unmapped the target before it failed. As a hint, this fills only a hole.
    if (u64 hole = map_anonymous(size, MAP_NORESERVE, to); hole && hole != to)
      unmap({hole, hole + size});
    if (moved == MAP_FAILED || moved == pointer(from.from)) return false;
    // Old versions of UCX hook mremap, and drop the target.
    std::memcpy(pointer(to), moved, size);
    munmap(moved, size);
    return true;
  }

  static inline std::atomic<bool> movable_{true};
#else
  static constexpr bool movable_ = false;
#endif

  static inline AddressMap<u8, 21, 33> granules_;
  static inline AddressMap<bool, 21, 33> mapped_;
  static inline std::atomic<u64> advised_granules_{0}, moved_granules_{0}, holed_granules_{0};
  const HugePages huge_pages_;
  const bool on_request_, all_huge_;
};

}  // namespace dm
