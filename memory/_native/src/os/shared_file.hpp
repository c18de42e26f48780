// A file that processes have in common, in RAM or on a disk. It has no name, so no kill can leave
// it behind.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <map>

#include "os/system.hpp"

namespace dm {

// Its ranges are offsets in the file. `extend`, `map` and `replace_descriptor` need a lock.
class SharedFile {
 public:
  // It takes over a descriptor whose open file description no other process has.
  explicit SharedFile(int descriptor);
  SharedFile(const SharedFile&) = delete;

  ~SharedFile();

  // Like all that follow, it leaves the cause of a failure in errno.
  static int create(const char* name = "device-memory");

  // Unlike `dup`, it makes a new open file description, which has locks of its own.
  static int reopen(int descriptor);

  // -1 if the program has closed it, as a daemon does. The number may be another file's by now.
  int descriptor() const;

  // Their addresses, by offset. It needs the lock.
  const std::map<u64, Range>& mappings() const { return mappings_; }

  // What its space is given and freed in. On a disk, a write through a mapping takes space for all
  // of its folio, which may be as large as a granule.
  u64 unit() const { return is_on_disk_ ? GRANULE : SYSTEM_PAGE; }

  u64 inode() const { return identity_.st_ino; }

  void replace_descriptor(int other);

  // 0 on failure.
  u64 size() const;

  // Adds whole pages with no memory behind them. Empty on failure.
  Range extend(u64 nbytes);

  // The address of an extent, which stays mapped from now on. 0 on failure.
  u64 map(Range extent);

  // Pages that were not allocated first could fail at their first write, with SIGBUS.
  bool allocate(Range range) const;

  // Frees the whole pages of a range, for every process. False if the system refuses.
  bool punch(Range range) const;

  // Likewise through a mapping, which needs no descriptor.
  bool punch_mapped(Range addresses) const;

  // The kernel lets go of it when the description is closed and unmapped, however its process ends.
  static bool lock(int descriptor, u32 byte);

  // By another description. In doubt it is.
  bool is_locked(u32 byte) const;

 private:
  using flock = struct ::flock;

  static flock exclusive(u32 byte);

  std::atomic<int> descriptor_;
  struct stat identity_{};
  const bool is_on_disk_;
  std::map<u64, Range> mappings_;  // addresses, by offset
};

}  // namespace dm
