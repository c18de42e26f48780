#include "pool/zeros.hpp"

namespace dm {

std::atomic<u64> cleared_bytes{0};
// All large zeros that are live, and how much beyond MOST_CLEARED may be cleared. A race between
// threads on the second only moves that bound.
static std::atomic<u64> zeros_bytes{0}, earned{0};

void forget_zeros(Block* b) {
  u64 nbytes = b->use.charge.nbytes, credit = earned;
  if (std::exchange(b->use.zeroed, Zeroed::No) == Zeroed::ByWriting)
    cleared_bytes -= nbytes;
  else if (is_resident(b->address + hash_bits(b->address + nbytes, 32) % nbytes))
    credit += nbytes;
  else
    credit = minus(credit, 4 * nbytes);
  earned =
      std::min(credit, 2 * (zeros_bytes -= nbytes));  // so it ends with the work that earned it
}

// Whether the used pages of a large block are to be written, and not given back.
static bool clears_by_writing(Block* b, Range used) {
  u64 nbytes = b->use.charge.nbytes, total = cleared_bytes + nbytes;
  bool writes = used.size() && nbytes <= MOST_CLEARED && total <= MOST_CLEARED + earned &&
                (total <= 4 * MiB || is_resident(used.to - 1));
  b->use.zeroed = writes ? Zeroed::ByWriting : Zeroed::ByFreshPages;
  zeros_bytes += nbytes;
  if (writes) cleared_bytes += nbytes;
  return writes;
}

static bool is_zero(Range part) {
  auto* bytes = static_cast<u8*>(pointer(part.from));
  return !part.size() || (!bytes[0] && !std::memcmp(bytes, bytes + 1, part.size() - 1));
}

// Reading spares a page that no one has written.
static void clear_if_dirty(Range part) {
  if (!is_zero(part)) std::memset(pointer(part.from), 0, part.size());
}

static void clear_by_decommit(Pool& pool, Range part) {
  Range pages = part.inner(pool.page_size);
  if (pages.size()) pool.source->decommit(pages);
  clear_if_dirty(part.below(pages));
  clear_if_dirty(part.above(pages));
}

// The end of the pages from `part`'s start that are all zero, or that all are not.
static u64 end_of_run(Range part, bool zero) {
  u64 at = part.from;
  while (at < part.to) {
    u64 next = std::min(round_down(at + SYSTEM_PAGE, SYSTEM_PAGE), part.to);
    if (is_zero({at, next}) != zero) break;
    at = next;
  }
  return at;
}

static void clear_dirty_pages(Range part) {
  while ((part.from = end_of_run(part, true)) < part.to) {
    u64 end = end_of_run(part, false);
    std::memset(pointer(part.from), 0, end - part.from);
    part.from = end;
  }
}

void copy_sparsely(Pool& pool, Range from, u64 to) {
  u64 shift = to - from.from;
  bool prepared = false;
  for (Range rest = from; rest.size();) {
    u64 zeros = from.size() < WORTH_PAGING ? rest.to : end_of_run(rest, false);
    std::memcpy(pointer(rest.from + shift), pointer(rest.from), zeros - rest.from);
    if (zeros + WORTH_PAGING <= rest.to && !std::exchange(prepared, true))
      prepare_to_read(Range{zeros, rest.to}.outer(SYSTEM_PAGE));
    rest.from = end_of_run({zeros, rest.to}, true);
    Range target{zeros + shift, rest.from + shift};
    if (target.size() >= WORTH_PAGING && !is_resident(target.to - SYSTEM_PAGE))
      clear_by_decommit(pool, target);
    else
      clear_dirty_pages(target);
  }
}

void zero_block(Block* b, const Request& r) {
  Pool& pool = *b->pool;
  Range bytes{user_address(b), user_address(b) + r.charge.nbytes};
  Range fresh = pool.guard ? Range{} : r.fresh;  // the debug option has painted them
  Range below = bytes.below(fresh), above = bytes.above(fresh);
  Range larger = below.size() > above.size() ? below : above;
  bool writes = bytes.size() < WORTH_PAGING ||
                clears_by_writing(b, larger.size() < WORTH_PAGING ? Range{} : larger);
  for (Range part : {below, above}) {
    if (!part.size()) continue;
    if (writes || part.size() < WORTH_PAGING) {
      std::memset(pointer(part.from), 0, part.size());
      continue;
    }
    clear_by_decommit(pool, part);
    pool.source->prepare(b->range(), r.huge_pages);
  }
}

}  // namespace dm
