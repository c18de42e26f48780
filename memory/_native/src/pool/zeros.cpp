#include "pool/zeros.hpp"

namespace dm {

std::atomic<u64> cleared_bytes{0};

static bool may_clear(Block* b, Range part) {
  if (part.size() < WORTH_PAGING) return true;
  u64 total = cleared_bytes + part.size();
  if (total > MOST_CLEARED || (total > 4 * MiB && !is_resident(part.to - SYSTEM_PAGE)))
    return false;
  b->use.cleared += part.size();
  cleared_bytes += part.size();
  return true;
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
  for (Range part : {bytes.below(fresh), bytes.above(fresh)}) {
    if (!part.size()) continue;
    if (may_clear(b, part)) {
      std::memset(pointer(part.from), 0, part.size());
      continue;
    }
    clear_by_decommit(pool, part);
    pool.source->prepare(b->range(), r.huge_pages);
  }
}

}  // namespace dm
