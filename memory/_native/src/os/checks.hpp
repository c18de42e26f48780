// What the checked build adds: -DDM_CHECKED for the asserts, and AddressSanitizer for poisoning.
#pragma once

#include "os/numbers.hpp"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#ifdef DM_CHECKED
#define DM_ASSERT(condition) \
  ((condition) ? void() : dm::fail_assert(#condition, __FILE__, __LINE__))
#else
#define DM_ASSERT(condition) static_cast<void>(sizeof(!(condition)))
#endif

#define DM_FAST_PATH __attribute__((flatten))
#define DM_SLOW_PATH __attribute__((noinline))

namespace dm {

[[noreturn]] void fail_assert(const char* condition, const char* file, int line);

// The locks of places that this thread holds. Only the checked build counts them.
extern __thread int locks_held;

#ifdef __SANITIZE_ADDRESS__
// Any access to the range is an error from now on. Only its first 64 MiB are marked.
void poison(Range range);
void unpoison(Range range);
#else
inline void poison(Range) {}
inline void unpoison(Range) {}
#endif

}  // namespace dm
