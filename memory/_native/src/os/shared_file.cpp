#include "os/shared_file.hpp"

namespace dm {

SharedFile::SharedFile(int descriptor)
    : descriptor_(descriptor), is_on_disk_(fcntl(descriptor, F_GET_SEALS) < 0) {
  if (descriptor < 0 || !fstat(descriptor, &identity_)) return;
  report_failure("fstat", "a shared file cannot be used");
  close(descriptor_.exchange(-1));
}

SharedFile::~SharedFile() {
  for (auto& [offset, addresses] : mappings_) unmap(addresses);
  replace_descriptor(-1);
}

int SharedFile::create(const char* name) {
  int made = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (made < 0) return -1;
  if (fchmod(made, S_IRUSR | S_IWUSR))
    report_failure("fchmod", "only /proc keeps other users from a shared file");
  if (fcntl(made, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL))
    report_failure("fcntl", "a shared file is not sealed against truncation");
  return made;
}

int SharedFile::reopen(int descriptor) {
  char path[32];
  std::snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
  return open(path, O_RDWR | O_CLOEXEC);
}

int SharedFile::descriptor() const {
  struct stat now;
  int own = descriptor_;
  bool same = !fstat(own, &now) && now.st_ino == identity_.st_ino && now.st_dev == identity_.st_dev;
  return same ? own : -1;
}

void SharedFile::replace_descriptor(int other) {
  if (int own = descriptor(); own >= 0) close(own);
  descriptor_ = other;
}

u64 SharedFile::size() const {
  struct stat now;
  return fstat(descriptor(), &now) ? 0 : now.st_size;
}

Range SharedFile::extend(u64 nbytes) {
  struct stat now;
  if (fstat(descriptor(), &now)) return {};
  u64 end = now.st_size;
  return ftruncate(descriptor(), round_up(end + nbytes, unit())) ? Range{}
                                                                 : Range{end, end + nbytes};
}

u64 SharedFile::map(Range extent) {
  if (auto found = mappings_.find(extent.from); found != mappings_.end()) return found->second.from;
  // A mapping keeps its description open, also in a forked child, and so would keep our lock.
  u64 at = is_on_disk_ ? map_aligned(extent.size(), MAP_NORESERVE, PROT_NONE) : 0;
  if (is_on_disk_ && !at) return 0;
  int own = descriptor(), lockless = reopen(own);
  void* mapped = mmap(pointer(at), extent.size(), READ_WRITE, MAP_SHARED | (at ? MAP_FIXED : 0),
                      lockless < 0 ? own : lockless, extent.from);
  if (lockless >= 0) close(lockless);
  if (mapped == MAP_FAILED) {
    if (at) unmap({at, at + extent.size()});
    return 0;
  }
  Range addresses =
      mappings_[extent.from] = {address_of(mapped), address_of(mapped) + extent.size()};
  advise(addresses, MADV_DONTDUMP);  // a dump would give pages to all of it
  return address_of(mapped);
}

bool SharedFile::allocate(Range range) const {
  int own = descriptor();
  range = range.outer(unit());
  while (range.size()) {
    u64 step = std::min(range.size(), 2 * GRANULE);  // a signal undoes the whole call
    if (!fallocate(own, 0, range.from, step))
      range.from += step;
    else if (errno != EINTR)
      return false;
  }
  return true;
}

bool SharedFile::punch(Range range) const {
  Range pages = range.inner(unit());
  constexpr int HOLE = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  return !pages.size() || !fallocate(descriptor(), HOLE, pages.from, pages.size());
}

bool SharedFile::punch_mapped(Range addresses) const {
  Range pages = addresses.inner(unit());
  return !pages.size() || advise(pages, MADV_REMOVE);
}

bool SharedFile::lock(int descriptor, u32 byte) {
  flock request = exclusive(byte);
  return !fcntl(descriptor, F_OFD_SETLK, &request);
}

bool SharedFile::is_locked(u32 byte) const {
  flock request = exclusive(byte);
  return fcntl(descriptor(), F_OFD_GETLK, &request) || request.l_type != F_UNLCK;
}

flock SharedFile::exclusive(u32 byte) {
  flock request{};
  request.l_type = F_WRLCK;
  request.l_start = byte;
  request.l_len = 1;
  return request;
}

}  // namespace dm
