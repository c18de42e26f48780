#include "shared/seat_lock.hpp"

namespace dm {

bool SeatLock::keep(int descriptor) {
  void* mapped = mmap(nullptr, SYSTEM_PAGE, PROT_NONE, MAP_SHARED, descriptor, 0);
  int error = errno;
  page_ = mapped == MAP_FAILED ? 0 : address_of(mapped);
  if (page_ && !mappings_keep_locks())
    file_.emplace(descriptor);
  else
    close(descriptor);
  lend(false);
  errno = error;
  return page_;
}

void SeatLock::lend(bool lent) {
  if (page_ && !advise({page_, page_ + SYSTEM_PAGE}, lent ? MADV_DOFORK : MADV_DONTFORK))
    report_failure("madvise", "a forked child may keep its parent's shared blocks alive");
}

void SeatLock::release() {
  if (page_) unmap({page_, page_ + SYSTEM_PAGE});
  forget();
}

void SeatLock::forget() {
  page_ = 0;
  file_.reset();
}

bool SeatLock::mappings_keep_locks() {
  static bool known = false, kept = false;
  if (known) return kept;
  SharedFile file(SharedFile::create());
  int locked = SharedFile::reopen(file.descriptor());
  if (locked < 0) return false;
  void* mapped = mmap(nullptr, SYSTEM_PAGE, PROT_NONE, MAP_SHARED, locked, 0);
  known = mapped != MAP_FAILED && SharedFile::lock(locked, 0);
  close(locked);
  kept = known && file.is_locked(0);
  if (mapped != MAP_FAILED) unmap({address_of(mapped), address_of(mapped) + SYSTEM_PAGE});
  return kept;
}

}  // namespace dm
