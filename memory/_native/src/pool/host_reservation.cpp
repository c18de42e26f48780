#include "pool/host_reservation.hpp"

namespace dm {

// Each open run and each hole is a mapping, and Linux allows 65,530 by default. Past this many runs
// in the process, a hole stays writable where closing it would make one more.
constexpr u64 MOST_RUNS = 8192;
static std::atomic<u64> open_runs{0};

// From here a hole is mapped afresh, which also frees its page tables.
constexpr u64 WORTH_RENEWING = 32 * MiB;

static bool protect(Range pages, int access) {
  return !mprotect(pointer(pages.from), pages.size(), access);
}

// Linux gives a mapping an anon_vma at its first write, and never merges two that have different
// ones. Runs that are split from one written mapping share it, and so merge when they meet.
static void write_once(Range closed, int access) {
  Range page{closed.from, closed.from + SYSTEM_PAGE};
  if (!protect(page, READ_WRITE)) return;
  *static_cast<volatile u8*>(pointer(page.from)) = 0;
  discard_pages(page);
  if (!protect(page, access)) report_failure("mprotect", "a page of a Buffer stays writable");
}

HostReservation::HostReservation(HugePages huge_pages, u64 size, bool readable_holes)
    : pages_(huge_pages), hole_access_(readable_holes ? PROT_READ : PROT_NONE) {
  size = round_up(std::max<u64>(size, 1), GRANULE);
  if (u64 address = pages_.map_closed(size)) {
    range_ = {address, address + size};
    write_once(range_, PROT_NONE);
  }
}

HostReservation::~HostReservation() {
  open_runs -= open_.count();
  if (range_.size()) pages_.release({range_.from, range_.size()}, nullptr);
}

void HostReservation::note_open(Range pages, bool open) {
  u64 before = open_.count();
  if (open)
    open_.add(pages);
  else
    open_.remove(pages);
  open_runs += open_.count() - before;
}

bool HostReservation::commit(Range pages) {
  if (!pages_.commit(pages)) return false;
  if (is_shut_ && hole_access_ != PROT_NONE && !protect(range_, hole_access_)) return false;
  is_shut_ = false;
  Range opened = pages;
  if (open_runs >= MOST_RUNS) {
    if (u64 end = open_.end_below(pages.to))
      opened.from = std::min(pages.from, end);
    else
      opened.to = std::max(pages.to, open_.start_from(pages.to));
  }
  if (!protect(opened, READ_WRITE)) return false;
  note_open(opened, true);
  committed_.add(pages);
  return true;
}

bool HostReservation::renew(Range pages, int access) {
  if (!pages_.close_afresh(pages)) return false;
  write_once(pages, PROT_NONE);
  if (access != PROT_NONE && !protect(pages, access))
    report_failure("mprotect", "a hole in a sparse Buffer cannot be read");
  return true;
}

void HostReservation::decommit(Range pages) {
  bool shuts = pages.size() == range_.size();
  committed_.remove(pages);
  if (!committed_.size() && open_.size() > pages.size())  // holes that were left writable
    pages = {open_.start_from(range_.from), open_.end_below(range_.to)};
  if (shuts) pages = range_;
  int access = (is_shut_ |= shuts) ? PROT_NONE : hole_access_;
  bool splits = open_runs >= MOST_RUNS &&
                open_.size_within({pages.from - 1, pages.to + 1}) == pages.size() + 2;
  if (pages_.all_huge() && pages.inner(GRANULE).size() != pages.size()) split_huge_pages(pages);
  if (splits || pages.size() < WORTH_RENEWING || !renew(pages, access)) {
    discard_pages(pages);
    if (splits) return;
    if (!protect(pages, access))
      return report_failure("mprotect", "pages that a Buffer gave back stay writable");
  }
  note_open(pages, false);
}

}  // namespace dm
