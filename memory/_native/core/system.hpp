// Plain calls to the system. None is made under the lock, and none uses malloc: a thread's first
// malloc costs 64 MiB of address space, which the purger must not take from a program.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>

#include "numbers.hpp"

namespace dm {

inline const u64 SYSTEM_PAGE = sysconf(_SC_PAGESIZE);
constexpr int READ_WRITE = PROT_READ | PROT_WRITE;

// Gives 0 on failure.
inline u64 map_anonymous(u64 size, int flags, u64 at = 0, int access = READ_WRITE) {
  void* mapped = mmap(pointer(at), size, access, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  return mapped == MAP_FAILED ? 0 : address_of(mapped);
}

// For pinned memory, which must stay on the same pages across a fork. Gives 0 on failure.
inline u64 map_shared(u64 size) {
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return mapped == MAP_FAILED ? 0 : address_of(mapped);
}

inline void unmap(Range range) {
  if (range.size()) munmap(pointer(range.from), range.size());
}

// Aligned to a granule. Linux maps downwards, so keeping the top part leaves no gap to the last
// mapping, and the two count as one against its limit of 65,530.
inline u64 map_aligned(u64 size, int flags, int access = READ_WRITE) {
  u64 start = size < UNLIMITED - GRANULE ? map_anonymous(size + GRANULE, flags, 0, access) : 0;
  if (!start) return 0;
  u64 address = round_down(start + GRANULE, GRANULE);
  unmap({start, address});
  unmap({address + size, start + size + GRANULE});
  return address;
}

inline void advise_huge_pages([[maybe_unused]] Range range, [[maybe_unused]] bool wanted) {
#ifdef MADV_HUGEPAGE
  madvise(pointer(range.from), range.size(), wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
}

// Gives whole pages back, and leaves them reading as zero.
inline void discard_pages(Range range) {
  if (!range.size()) return;
#ifdef __linux__
  constexpr int DONTNEED_LOCKED = 24;  // Linux 5.18; older C libraries lack the name
  for (int advice : {MADV_DONTNEED, DONTNEED_LOCKED})
    if (!madvise(pointer(range.from), range.size(), advice)) return;
#endif
  // An older Linux refuses for locked memory, and elsewhere the call does not clear.
  if (!map_anonymous(range.size(), MAP_FIXED | MAP_NORESERVE, range.from))
    std::memset(pointer(range.from), 0, range.size());
}

inline bool is_resident([[maybe_unused]] u64 address) {
  unsigned char flags = 0;
#ifdef __linux__
  mincore(pointer(round_down(address, SYSTEM_PAGE)), SYSTEM_PAGE, &flags);
#endif
  return flags & 1;
}

// Spares a fault for each untouched page that is about to be read. They stay without memory.
inline void prepare_to_read([[maybe_unused]] Range range) {
#ifdef __linux__
  constexpr int POPULATE_READ = 22;  // Linux 5.14; older C libraries lack the name
  madvise(pointer(range.from), range.size(), POPULATE_READ);
#endif
}

// Allocates and maps pages in one call. False if there is no room, or the kernel is too old.
inline bool populate([[maybe_unused]] Range range) {
#ifdef __linux__
  constexpr int POPULATE_WRITE = 23;  // Linux 5.14, as above
  return !madvise(pointer(range.from), range.size(), POPULATE_WRITE);
#else
  return false;
#endif
}

// Zeroed memory for the core's own tables, which costs a page at a time as it is touched.
inline void* map_table(u64 size) {
  u64 address = map_anonymous(size, MAP_NORESERVE);
  if (address) advise_huge_pages({address, address + size}, false);
  return pointer(address);
}

template <typename T>
class MappedArray {
 public:
  explicit MappedArray(u64 count)
      : size_((count + 1) * sizeof(T)), items_(static_cast<T*>(map_table(size_))) {
    if (!items_) throw std::bad_alloc();
  }
  ~MappedArray() { munmap(items_, size_); }
  MappedArray(const MappedArray&) = delete;

  T& operator[](u64 index) const { return items_[index]; }

 private:
  u64 size_;
  T* items_;
};

// Has malloc give back what it holds unused.
inline void trim_malloc() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

// The start of a small file, such as those in /proc. It is empty if it cannot be read.
template <u64 MOST = 128>
struct FileText {
  explicit FileText(const char* folder, const char* name = "") {
    char path[1024];
    bool fits = std::snprintf(path, sizeof path, "%s%s", folder, name) < int(sizeof path);
    int file = fits ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    text[file < 0 ? 0 : std::max<ssize_t>(read(file, text, MOST - 1), 0)] = 0;
    if (file >= 0) close(file);
  }

  char text[MOST];
};

// The whole number at the start of `text`, which a space or the end must follow.
inline u64 parse_number(const char* text, u64 otherwise) {
  const char* end = text + std::strspn(text, "0123456789");
  bool whole = end != text && (!*end || std::strchr(" \r\n", *end));
  return whole ? std::strtoull(text, nullptr, 10) : otherwise;
}

// The number that follows `key` and any spaces, or 0.
inline u64 number_after(const char* text, const char* key) {
  const char* found = std::strstr(text, key);
  if (found) found += std::strlen(key);
  return found ? parse_number(found + std::strspn(found, " "), 0) : 0;
}

inline const bool STRICT_OVERCOMMIT = FileText<>("/proc/sys/vm/overcommit_memory").text[0] == '2';

inline bool has_locked_pages(Range pages) {
  return msync(pointer(pages.from), pages.size(), MS_INVALIDATE) && errno == EBUSY;
}

// After mlockall(MCL_FUTURE), which gives every new mapping its pages at once.
inline bool locks_new_mappings() {
  u64 probe = map_anonymous(SYSTEM_PAGE, 0);
  bool locked = !probe || has_locked_pages({probe, probe + SYSTEM_PAGE});
  if (probe) unmap({probe, probe + SYSTEM_PAGE});
  return locked;
}

// Undoes mprotect, madvise and mlock on whole pages. With `dumped` they are part of a core dump
// again too.
inline void reset_attributes(Range pages, bool dumped) {
  constexpr int KEEPONFORK = 19;  // Linux 4.14; older C libraries lack the name
  void* start = pointer(pages.from);
  mprotect(start, pages.size(), READ_WRITE);
  madvise(start, pages.size(), MADV_DOFORK);
  madvise(start, pages.size(), KEEPONFORK);
  if (dumped) madvise(start, pages.size(), MADV_DODUMP);
  if (!has_locked_pages(pages)) return;
  // Unless mlockall has locked them, and so our own data too.
  Range own = Range{address_of(&SYSTEM_PAGE), address_of(&SYSTEM_PAGE + 1)}.outer(SYSTEM_PAGE);
  if (!has_locked_pages(own) && !locks_new_mappings()) munlock(start, pages.size());
}

// Under `ulimit -v`, strict overcommit or mlockall, what we reserve is lost to the program.
inline bool address_space_is_free() {
  for (auto resource : {RLIMIT_AS, RLIMIT_DATA})
    if (rlimit limit; !getrlimit(resource, &limit) && limit.rlim_cur != RLIM_INFINITY) return false;
  return !STRICT_OVERCOMMIT && !locks_new_mappings();
}

}  // namespace dm
