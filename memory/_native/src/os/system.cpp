#include "os/system.hpp"

namespace dm {

const u64 SYSTEM_PAGE = sysconf(_SC_PAGESIZE);

void report_failure(const char* call, const char* effect) {
  static std::atomic<u64> reported{0};
  u64 bit = u64{1} << hash_bits(std::hash<std::string_view>()(call), 6);
  int cause = errno;
  if (!(reported.fetch_or(bit) & bit) &&
      dprintf(STDERR_FILENO, "memory: warning: %s failed, so %s: %s\n", call, effect,
              std::strerror(cause)) < 0)
    reported &= ~bit;  // this thread has no standard error
  errno = cause;
}

bool advise(Range pages, int advice) {
  DM_ASSERT(!locks_held);
  return !madvise(pointer(pages.from), pages.size(), advice);
}

u64 map_anonymous(u64 size, int flags, u64 at, int access) {
  DM_ASSERT(!locks_held);
  void* mapped = mmap(pointer(at), size, access, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  return mapped == MAP_FAILED ? 0 : address_of(mapped);
}

u64 map_shared(u64 size) {
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return mapped == MAP_FAILED ? 0 : address_of(mapped);
}

void unmap(Range range) {
  DM_ASSERT(!locks_held);
  if (!range.size() || !munmap(pointer(range.from), range.size())) return;
  report_failure("munmap", "some addresses stay reserved");
  advise(range, MADV_DONTNEED);
}

u64 map_aligned(u64 size, int flags, int access) {
  u64 start = size < UNLIMITED - GRANULE ? map_anonymous(size + GRANULE, flags, 0, access) : 0;
  if (!start) return 0;
  u64 address = round_down(start + GRANULE, GRANULE);
  unmap({start, address});
  unmap({address + size, start + size + GRANULE});
  return address;
}

void advise_huge_pages(Range range, bool wanted) {
  advise(range, wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

void split_huge_pages(Range pages) {
  constexpr int COLD = 20;  // Linux 5.4, which splits a huge page for advice on a part of it
  for (u64 page : {pages.from, pages.to - SYSTEM_PAGE}) advise({page, page + SYSTEM_PAGE}, COLD);
}

void discard_pages(Range range) {
  if (!range.size()) return;
  constexpr int DONTNEED_LOCKED = 24;  // Linux 5.18; older C libraries lack the name
  for (int advice : {MADV_DONTNEED, DONTNEED_LOCKED})
    if (advise(range, advice)) return;
  // An older Linux refuses for locked memory.
  if (!map_anonymous(range.size(), MAP_FIXED | MAP_NORESERVE, range.from))
    std::memset(pointer(range.from), 0, range.size());
}

bool is_resident(u64 address) {
  unsigned char flags = 0;
  return !mincore(pointer(round_down(address, SYSTEM_PAGE)), SYSTEM_PAGE, &flags) && flags & 1;
}

u64 resident_part(Range pages) {
  unsigned char flags[4 * KiB];
  u64 count = 0;
  for (u64 at = pages.from, size; at < pages.to; at += size) {
    size = std::min(pages.to - at, sizeof flags * SYSTEM_PAGE);
    if (mincore(pointer(at), size, flags)) continue;
    for (u64 i = 0, end = size / SYSTEM_PAGE; i < end; ++i) count += flags[i] & 1;
  }
  return count * SYSTEM_PAGE;
}

void prepare_to_read(Range range) {
  constexpr int POPULATE_READ = 22;  // Linux 5.14; older C libraries lack the name
  advise(range, POPULATE_READ);
}

bool populate(Range range) {
  constexpr int POPULATE_WRITE = 23;  // Linux 5.14, as above
  return advise(range, POPULATE_WRITE);
}

void* map_table(u64 size) {
  u64 address = map_anonymous(size, MAP_NORESERVE);
  if (address) advise_huge_pages({address, address + size}, false);
  return pointer(address);
}

void trim_malloc() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

u64 parse_number(const char* text, u64 otherwise) {
  const char* end = text + std::strspn(text, "0123456789");
  bool whole = end != text && (!*end || std::strchr(" \r\n", *end));
  return whole ? std::strtoull(text, nullptr, 10) : otherwise;
}

u64 number_after(const char* text, const char* key) {
  const char* found = std::strstr(text, key);
  if (found) found += std::strlen(key);
  return found ? parse_number(found + std::strspn(found, " \t"), 0) : 0;
}

const bool STRICT_OVERCOMMIT = FileText<>("/proc/sys/vm/overcommit_memory").text[0] == '2';

static bool has_locked_pages(Range pages) {
  return msync(pointer(pages.from), pages.size(), MS_INVALIDATE) && errno == EBUSY;
}

// After mlockall(MCL_FUTURE), which gives every new mapping its pages at once.
static bool locks_new_mappings() {
  u64 probe = map_anonymous(SYSTEM_PAGE, 0);
  bool locked = !probe || has_locked_pages({probe, probe + SYSTEM_PAGE});
  if (probe) unmap({probe, probe + SYSTEM_PAGE});
  return locked;
}

void reset_attributes(Range pages, bool dumped) {
  constexpr int KEEPONFORK = 19;  // Linux 4.14; older C libraries lack the name
  void* start = pointer(pages.from);
  if (mprotect(start, pages.size(), READ_WRITE))
    report_failure("mprotect", "a freed block keeps its protection");
  // A system that refuses one of these has refused its opposite too.
  advise(pages, MADV_DOFORK);
  advise(pages, KEEPONFORK);
  if (dumped) advise(pages, MADV_DODUMP);
  if (!has_locked_pages(pages)) return;
  // Unless mlockall has locked them, and so our own data too.
  Range own = Range{address_of(&SYSTEM_PAGE), address_of(&SYSTEM_PAGE + 1)}.outer(SYSTEM_PAGE);
  if (!has_locked_pages(own) && !locks_new_mappings() && munlock(start, pages.size()))
    report_failure("munlock", "a freed block stays locked");
}

bool address_space_is_free() {
  for (auto resource : {RLIMIT_AS, RLIMIT_DATA})
    if (rlimit limit; !getrlimit(resource, &limit) && limit.rlim_cur != RLIM_INFINITY) return false;
  return !STRICT_OVERCOMMIT && !locks_new_mappings();
}

}  // namespace dm
