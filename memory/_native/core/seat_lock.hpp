// What keeps a process's seat in a shared file: a mapping, made through the locked description.
//
// So a process stays a holder for as long as it has the file mapped. Closing descriptors, as a
// daemon does, cannot end that, and a kill or an exec always does.
#pragma once

#include <optional>

#include "shared_file.hpp"

namespace dm {

class SeatLock {
 public:
  SeatLock() = default;
  SeatLock(const SeatLock&) = delete;
  ~SeatLock() { release(); }

  // Takes over a descriptor that holds a lock. A forked child gets the lock only if it is `lent`.
  bool keep(int descriptor) {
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

  explicit operator bool() const { return page_; }

  void lend(bool lent) {
    if (page_) madvise(pointer(page_), SYSTEM_PAGE, lent ? MADV_DOFORK : MADV_DONTFORK);
  }

  void release() {
    if (page_) unmap({page_, page_ + SYSTEM_PAGE});
    forget();
  }

  // In a forked child that was not lent it, where the page is not mapped.
  void forget() {
    page_ = 0;
    file_.reset();
  }

 private:
  // Linux's do. A sandbox's may not, and the descriptor then stays open.
  static bool mappings_keep_locks() {
    static bool known = false, kept = false;
    if (known) return kept;
    SharedFile file(SharedFile::create());
    int locked = SharedFile::reopen(file.descriptor());
    if (locked < 0) return false;
    void* mapped = mmap(nullptr, SYSTEM_PAGE, PROT_NONE, MAP_SHARED, locked, 0);
    known = mapped != MAP_FAILED && SharedFile::lock(locked, 0);
    close(locked);
    kept = known && file.is_locked(0);
    if (mapped != MAP_FAILED) munmap(mapped, SYSTEM_PAGE);
    return kept;
  }

  u64 page_ = 0;
  std::optional<SharedFile> file_;
};

}  // namespace dm
