#include "pool/host_pages.hpp"

#include "pool/process.hpp"

namespace dm {

//  Of all such sources.
static std::atomic<bool> movable{true};
static AddressMap<u8, 21, 33> granule_flags;
static AddressMap<u8, 21, 33> granule_uses;
static std::atomic<u64> advised_granules{0}, moved_granules{0}, holed_granules{0};

HostPages::HostPages(HugePages huge_pages)
    : PageSource(SYSTEM_PAGE, true),
      huge_pages_(huge_pages),
      // Where the system gives huge pages to all, or to none, asking would change nothing.
      on_request_(huge_pages == HugePages::Auto && system_says("[madvise]")),
      all_huge_(huge_pages == HugePages::Always ||
                (huge_pages == HugePages::Auto && system_says("[always]"))) {
  pages_on_demand = true;
}

u64 HostPages::map_closed(u64 size) const {
  return adopt(map_aligned(size, MAP_NORESERVE, PROT_NONE), size, FOR_RESERVATION);
}

bool HostPages::close_afresh(Range range) const {
  if (!map_anonymous(range.size(), MAP_FIXED | MAP_NORESERVE, range.from, PROT_NONE)) return false;
  apply_option(range);
  return true;
}

bool HostPages::holds(u64 address) {
  auto* entry = granule_uses.find(address);
  return entry && *entry;
}

void HostPages::for_each_range(const std::function<void(Range)>& visit) {
  for_each_range(FOR_POOL | FOR_RESERVATION, visit);
}

void HostPages::for_each_pool_range(const std::function<void(Range)>& visit) {
  for_each_range(FOR_POOL, visit);
}

void HostPages::for_each_range(u8 uses, const std::function<void(Range)>& visit) {
  Range run;
  granule_uses.for_each([&](u64 granule) {
    if (!(*granule_uses.find(granule) & uses)) return;
    if (granule != run.to) {
      if (run.size()) visit(run);
      run.from = granule;
    }
    run.to = granule + GRANULE;
  });
  if (run.size()) visit(run);
}

Segment HostPages::reserve(u64 least, u64 wanted) {
  if (!commit({0, least})) return {};  // before the cache is given up for it
  for (u64 size : {address_space_is_free() ? wanted : least, least})
    if (u64 address = adopt(map_aligned(size, MAP_NORESERVE), size)) return {address, size};
  return {};
}

Segment HostPages::extend(u64 end, u64 size) {
  constexpr u64 GAP = 64 * GiB;
  if (size > UNLIMITED / 2 || !address_space_is_free() || !commit({0, size})) return {};
  u64 address = end ? map_anonymous(size, MAP_NORESERVE, end)
                    : map_aligned(size + GAP, MAP_NORESERVE, PROT_NONE);
  if (!address) return {};
  Range range{address, address + size};
  if (!end) unmap({range.to, range.to + GAP});
  if (end ? address == end : !mprotect(pointer(address), size, READ_WRITE))
    return {adopt(address, size), size};
  unmap(range);
  return {};
}

bool HostPages::release(const Segment& segment, Block*) {
  clear_flags(segment.range());
  mark(segment.range(), 0);
  unmap(segment.range());
  return true;
}

bool HostPages::commit(Range range) {
  if (range.size() < 256 * MiB || !address_space_is_free()) return true;
  u64 probe = map_anonymous(range.size(), 0);
  if (probe) unmap({probe, probe + range.size()});
  return probe;
}

bool HostPages::decommit(Range range) {
  Range whole = range.inner(GRANULE);
  if (whole.size() && map_anonymous(whole.size(), MAP_FIXED | MAP_NORESERVE, whole.from)) {
    clear_flags(whole);
    apply_option(whole);
  } else {
    whole = {};
  }
  for (Range edge : {range.below(whole), range.above(whole)}) {
    if (!edge.size()) continue;
    if (all_huge_ || (flags_of(edge.from) | flags_of(edge.to - 1)) & ADVISED)
      split_huge_pages(edge);
    // Or khugepaged would fill the hole again.
    all_huge_ ? forbid_huge_pages(edge.outer(GRANULE)) : set_advice(edge.outer(GRANULE), false);
    discard_pages(edge);
  }
  return true;
}

bool HostPages::can_move() const { return movable && moved_granules < MOST_MOVED; }

bool HostPages::move(Range from, u64 to) {
  auto* flags = granule_flags.find_or_add(to);
  if (!flags || !can_move() || (flags_of(from.from) & SPLIT)) return false;
  // Leaving the source mapped keeps another thread's mmap out of the segment.
  constexpr int DONTUNMAP = 4;  // Linux 5.7; older C libraries lack the name
  u64 size = from.size();
  void* moved = mremap(pointer(from.from), size, size, MREMAP_MAYMOVE | MREMAP_FIXED | DONTUNMAP,
                       pointer(to));
  if (moved != pointer(to)) return recover(moved, from, to);
  u8 before = size == GRANULE ? flags->exchange(MOVED) : flags->fetch_or(MOVED | SPLIT);
  if (!(before & MOVED)) ++moved_granules;
  if (size == GRANULE && before & HOLED) --holed_granules;
  if (flags_of(from.from) & ADVISED) advise_huge_pages({to, to + size}, false);
  return true;
}

void HostPages::prepare(Range range, bool huge_pages) {
  if (all_huge_ && holed_granules) allow_huge_pages(range.inner(GRANULE));
  if (!on_request_) return;
  if (huge_pages)
    set_advice(range.inner(GRANULE), true);
  else if (advised_granules.load(std::memory_order_relaxed))
    set_advice(range.outer(GRANULE), false);
}

bool HostPages::system_says(const char* choice) {
  return std::strstr(FileText<>("/sys/kernel/mm/transparent_hugepage/enabled").text, choice);
}

void HostPages::forbid_huge_pages(Range granules) {
  for (u64 at = granules.from; at < granules.to && holed_granules < MOST_HOLED; at += GRANULE) {
    auto* flags = granule_flags.find_or_add(at);
    if (flags && !(flags->fetch_or(HOLED) & HOLED)) ++holed_granules;
    advise_huge_pages({at, at + GRANULE}, false);
  }
}

void HostPages::allow_huge_pages(Range granules) {
  for (u64 at = granules.from; at < granules.to; at += GRANULE) {
    if (!(flags_of(at) & HOLED)) continue;
    granule_flags.find(at)->fetch_and(~HOLED);
    --holed_granules;
    advise_huge_pages({at, at + GRANULE}, true);
  }
}

u64 HostPages::adopt(u64 address, u64 size, Use use) const {
  if (!address) return 0;
  apply_option({address, address + size});
  mark({address, address + size}, use);
  return address;
}

void HostPages::apply_option(Range range) const {
  if (huge_pages_ != HugePages::Auto) advise_huge_pages(range, huge_pages_ == HugePages::Always);
}

void HostPages::mark(Range granules, u8 use) {
  for (u64 at = granules.from; at < granules.to; at += GRANULE)
    if (auto* entry = granule_uses.find_or_add(at)) entry->store(use, std::memory_order_relaxed);
  if (Gate* gate = process.gate) gate->note_mappings();
}

u8 HostPages::flags_of(u64 granule) {
  auto* flags = granule_flags.find(granule);
  return flags ? flags->load() : 0;
}

void HostPages::clear_flags(Range granules) {
  for (u64 at = granules.from;
       at < granules.to && advised_granules + moved_granules + holed_granules; at += GRANULE) {
    u8 flags = flags_of(at) ? granule_flags.find(at)->exchange(0) : 0;
    if (flags & ADVISED) --advised_granules;
    if (flags & MOVED) --moved_granules;
    if (flags & HOLED) --holed_granules;
  }
}

void HostPages::set_advice(Range granules, bool wanted) {
  Range changed;
  for (u64 at = granules.from; at < granules.to; at += GRANULE) {
    if (bool(flags_of(at) & ADVISED) == wanted) continue;
    auto* flags = granule_flags.find_or_add(at);
    if (!flags) break;
    // A neighbour in the same granule may be taking the advice back too.
    u8 before = wanted ? flags->fetch_or(ADVISED) : flags->fetch_and(~ADVISED);
    if (bool(before & ADVISED) != wanted) advised_granules += wanted ? 1 : -1;
    changed = {changed.size() ? changed.from : at, at + GRANULE};
  }
  if (changed.size()) advise_huge_pages(changed, wanted);
}

bool HostPages::recover(void* moved, Range from, u64 to) {
  u64 size = from.size();
  movable = false;
  // The kernel may have unmapped the target before it failed. As a hint, this fills only a hole.
  if (u64 hole = map_anonymous(size, MAP_NORESERVE, to); hole && hole != to)
    unmap({hole, hole + size});
  if (moved == MAP_FAILED || moved == pointer(from.from)) return false;
  // Old versions of UCX hook mremap, and drop the target.
  std::memcpy(pointer(to), moved, size);
  unmap({address_of(moved), address_of(moved) + size});
  return true;
}

}  // namespace dm
