// Whether nothing but the calling thread can write this process's memory.
//
// A thread that waits on a private futex with no timeout wakes only when another of the process
// wakes it. If all wait so at one instant, they go on waiting until the caller acts.
#pragma once

#include <map>

#include "os/system.hpp"

namespace dm {

class Stillness {
 public:
  // It gives threads that spin before they sleep, as OpenMP's do, a moment to settle.
  Stillness();

  // True if the process is still, and no other thread has run since this was made.
  bool holds() const;

 private:
  using Switches = std::map<u32, u64>;  // how often each thread has left its processor

  static bool are_all_waiting(Switches& switches);

  bool was_still_ = false;
  Switches switches_;
};

}  // namespace dm
