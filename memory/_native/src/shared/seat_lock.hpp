// What keeps a process's seat in a shared file: a mapping, made through the locked description.
//
// So a process stays a holder for as long as it has the file mapped. Closing descriptors, as a
// daemon does, cannot end that, and a kill or an exec always does.
#pragma once

#include <optional>

#include "os/shared_file.hpp"

namespace dm {

class SeatLock {
 public:
  SeatLock() = default;
  SeatLock(const SeatLock&) = delete;
  ~SeatLock() { release(); }

  // Takes over a descriptor that holds a lock. A forked child gets the lock only if it is `lent`.
  bool keep(int descriptor);

  explicit operator bool() const { return page_; }

  void lend(bool lent);
  void release();

  // In a forked child that was not lent it, where the page is not mapped.
  void forget();

 private:
  // Linux's do. A sandbox's may not, and the descriptor then stays open.
  static bool mappings_keep_locks();

  u64 page_ = 0;
  std::optional<SharedFile> file_;
};

}  // namespace dm
