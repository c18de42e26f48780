// An anonymous file that processes have in common. It has no name, so no kill can leave it behind.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <map>

#include "system.hpp"

namespace dm {

// Its ranges are offsets in the file. `extend`, `map` and `replace_descriptor` need a lock.
class SharedFile {
 public:
  // It takes over a descriptor whose open file description no other process has.
  explicit SharedFile(int descriptor) : descriptor_(descriptor) { fstat(descriptor, &identity_); }
  SharedFile(const SharedFile&) = delete;

  ~SharedFile() {
    for (auto& [offset, addresses] : mappings_) unmap(addresses);
    replace_descriptor(-1);
  }

  // Like all that follow, it leaves the cause of a failure in errno.
  static int create() {
#ifdef __linux__
    int made = memfd_create("device-memory", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (made < 0) return -1;
    fchmod(made, S_IRUSR | S_IWUSR);
    fcntl(made, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL);  // a shorter file would mean SIGBUS
    return made;
#else
    return errno = ENOSYS, -1;
#endif
  }

  // Unlike `dup`, it makes a new open file description, which has locks of its own.
  static int reopen(int descriptor) {
    char path[32];
    std::snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    return open(path, O_RDWR | O_CLOEXEC);
  }

  // -1 if the program has closed it, as a daemon does. The number may be another file's by now.
  int descriptor() const {
    struct stat now;
    int own = descriptor_;
    bool same =
        !fstat(own, &now) && now.st_ino == identity_.st_ino && now.st_dev == identity_.st_dev;
    return same ? own : -1;
  }

  // Their addresses, by offset. It needs the lock.
  const std::map<u64, Range>& mappings() const { return mappings_; }

  u64 inode() const { return identity_.st_ino; }

  void replace_descriptor(int other) {
    if (int own = descriptor(); own >= 0) close(own);
    descriptor_ = other;
  }

  u64 size() const {
    struct stat now;
    return fstat(descriptor(), &now) ? 0 : now.st_size;
  }

  // Adds whole pages with no memory behind them. Empty on failure.
  Range extend(u64 nbytes) {
    u64 end = size();
    return ftruncate(descriptor(), end + nbytes) ? Range{} : Range{end, end + nbytes};
  }

  // The address of an extent, which stays mapped from now on. 0 on failure.
  u64 map(Range extent) {
    if (auto found = mappings_.find(extent.from); found != mappings_.end())
      return found->second.from;
    // A mapping keeps its description open, also in a forked child, and so would keep our lock.
    int own = descriptor(), lockless = reopen(own);
    void* mapped = mmap(nullptr, extent.size(), PROT_READ | PROT_WRITE, MAP_SHARED,
                        lockless < 0 ? own : lockless, extent.from);
    if (lockless >= 0) close(lockless);
    if (mapped == MAP_FAILED) return 0;
#ifdef __linux__
    madvise(mapped, extent.size(), MADV_DONTDUMP);  // a dump would give pages to all of it
#endif
    mappings_[extent.from] = {address_of(mapped), address_of(mapped) + extent.size()};
    return address_of(mapped);
  }

#ifdef __linux__
  // Pages that were not allocated first could fail at their first write, with SIGBUS.
  bool allocate(Range range) const {
    int own = descriptor();
    while (range.size()) {
      u64 step = std::min(range.size(), 2 * GRANULE);  // a signal undoes the whole call
      if (!fallocate(own, 0, range.from, step))
        range.from += step;
      else if (errno != EINTR)
        return false;
    }
    return true;
  }

  // Frees the whole pages of a range, for every process. False if the system refuses.
  bool punch(Range range) const {
    Range pages = range.inner(SYSTEM_PAGE);
    constexpr int HOLE = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    return !pages.size() || !fallocate(descriptor(), HOLE, pages.from, pages.size());
  }

  // Likewise through a mapping, which needs no descriptor.
  static bool punch_mapped(Range addresses) {
    Range pages = addresses.inner(SYSTEM_PAGE);
    return !pages.size() || !madvise(pointer(pages.from), pages.size(), MADV_REMOVE);
  }

  // The kernel lets go of it when the description is closed and unmapped, however its process ends.
  static bool lock(int descriptor, u32 byte) {
    flock request = exclusive(byte);
    return !fcntl(descriptor, F_OFD_SETLK, &request);
  }

  // By another description. In doubt it is.
  bool is_locked(u32 byte) const {
    flock request = exclusive(byte);
    return fcntl(descriptor(), F_OFD_GETLK, &request) || request.l_type != F_UNLCK;
  }
#else
  bool allocate(Range) const { return false; }
  bool punch(Range) const { return false; }
  static bool punch_mapped(Range) { return false; }
  static bool lock(int, u32) { return false; }
  bool is_locked(u32) const { return true; }
#endif

 private:
  using flock = struct ::flock;

  static flock exclusive(u32 byte) {
    flock request{};
    request.l_type = F_WRLCK, request.l_start = byte, request.l_len = 1;
    return request;
  }

  std::atomic<int> descriptor_;
  struct stat identity_{};
  std::map<u64, Range> mappings_;  // addresses, by offset
};

}  // namespace dm
