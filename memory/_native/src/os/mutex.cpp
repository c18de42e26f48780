#include "os/mutex.hpp"

namespace dm {

void sleep_while(std::atomic<u32>& word, u32 value, double seconds, bool across_processes) {
  timespec timeout{time_t(seconds), long((seconds - time_t(seconds)) * 1e9)};
  syscall(SYS_futex, &word, across_processes ? FUTEX_WAIT : FUTEX_WAIT_PRIVATE, value, &timeout);
}

void wake_all_processes(std::atomic<u32>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT32_MAX);
}

void Mutex::wait() {
  for (int spins = 0; spins < 100; ++spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (state_.load(std::memory_order_relaxed) == FREE && try_lock()) return;
  }
  while (state_.exchange(SLEEPERS, std::memory_order_acquire) != FREE)
    sleep_while(state_, SLEEPERS, 1);
}

}  // namespace dm
