// A thread of the library's own, and a budget for work that the program did not ask for.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <cerrno>

#include "os/mutex.hpp"

namespace dm {

// A share of the time that passes. It can be saved up to `most` seconds, and starts with that.
class Budget {
 public:
  Budget(double share, double most) : share_(share), most_(most), left_(most) {}

  bool has_time();

  void spend(double seconds) { left_ -= seconds; }

 private:
  double share_, most_, left_, counted_until_ = seconds_now();
};

// Gives the calling thread a table of descriptors to itself, with those below `kept` still open. A
// program may close any descriptor and reuse its number, so files that a background thread opens
// are not safe in the program's table. False if the system refuses.
bool separate_descriptors(int kept);

// Its owner has a mutex that guards `start` and `stop`.
class BackgroundThread {
 public:
  static constexpr const char* NAME = "device-mem:own";

  // False if the system refuses. An earlier run must have returned, or be about to.
  bool start(void* (*run)(void*), void* argument, u64 stack_size = MiB);

  // `wake_otherwise` is for a thread that may sleep on something else.
  void stop(void (*wake_otherwise)() = nullptr);

  // Ends its present sleep, or its next.
  void wake();

  // In a forked child, where it does not exist.
  void forget() { joinable_ = false; }

  // These three are for the thread itself.
  bool take_request() { return requests_.fetch_and(~WAKE); }
  bool is_stopping() const { return requests_ & STOP; }
  void sleep(double seconds);

 private:
  void join();
  static void* begin(void* self);

  static constexpr u32 STOP = 1, WAKE = 2;
  std::atomic<u32> requests_{0};
  bool joinable_ = false;
  pthread_t thread_{};
  void* (*run_)(void*) = nullptr;
  void* argument_ = nullptr;
};

}  // namespace dm
