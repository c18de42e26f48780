#include "os/checks.hpp"

#include <cstdlib>

namespace dm {

__thread int locks_held = 0;

void fail_assert(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "device-memory: %s:%d: failed assert: %s\n", file, line, condition);
  std::abort();
}

#ifdef __SANITIZE_ADDRESS__
// By a hash of the granule. Clearing the marks of a huge sparse block would fill the memory.
static std::atomic<bool> was_poisoned[1 << 16];

void poison(Range range) {
  range.to = std::min(range.to, range.from + 64 * MiB);
  for (u64 at = round_down(range.from, GRANULE); at < range.to; at += GRANULE)
    was_poisoned[hash_bits(at, 16)] = true;
  __asan_poison_memory_region(pointer(range.from), range.size());
}

void unpoison(Range range) {
  for (u64 at = round_down(range.from, GRANULE); at < range.to; at += GRANULE) {
    Range part{std::max(at, range.from), std::min(at + GRANULE, range.to)};
    if (was_poisoned[hash_bits(at, 16)])
      __asan_unpoison_memory_region(pointer(part.from), part.size());
  }
}
#endif

}  // namespace dm
