// Time, waiting, and a mutex that is quick when it is free.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <mutex>
#include <thread>
#include <utility>

#include "os/checks.hpp"

namespace dm {

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Since 1970.
inline u64 nanoseconds_now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

// Sleeps while `word` holds `value`, for at most `seconds`. It may return early.
void sleep_while(std::atomic<u32>& word, u32 value, double seconds, bool across_processes = false);

inline void wake_one(std::atomic<u32>& word) { syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1); }

void wake_all_processes(std::atomic<u32>& word);

// It is mostly held for tens of nanoseconds, so a waiter spins for a moment before it sleeps.
class Mutex {
 public:
  void lock() {
    if (!try_lock()) wait();
  }

  // True if a thread may have been asleep on it.
  bool unlock() {
    if (state_.exchange(FREE, std::memory_order_release) != SLEEPERS) return false;
    wake_one(state_);
    return true;
  }

  bool try_lock() {
    u32 expected = FREE;
    return state_.compare_exchange_strong(expected, HELD, std::memory_order_acquire);
  }

  // Between two steps of long work. It gives a sleeping waiter the time to wake and get in.
  void unlock_for_others() {
    if (unlock()) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }

 private:
  static constexpr u32 FREE = 0, HELD = 1, SLEEPERS = 2;

  void wait();

  std::atomic<u32> state_{FREE};
};

}  // namespace dm
