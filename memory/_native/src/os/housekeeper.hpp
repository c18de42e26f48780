// The one thread that does the library's chores: it watches caches, notices what other processes
// have dropped, and answers the job. It runs only while a chore is due, and never runs Python.
#pragma once

#include <limits>

#include "os/thread.hpp"

namespace dm {

// It is never destroyed.
class Chore {
 public:
  static constexpr double NEVER = std::numeric_limits<double>::infinity();
  Chore();

  // Makes it due now. False if the system refuses a thread.
  bool wake();
  // Likewise, but it also gives false where it would have to wait.
  bool try_wake();

 protected:
  // Gives the seconds until it is due again.
  virtual double work() = 0;

  // These two need a Pause. With a `word` it is also due when any process wakes that word.
  void follow(std::atomic<u32>* word);
  void cancel() { due_ = NEVER; }

  // For a chore that waits: whether a fork is waiting for it in turn.
  static bool should_hurry();

 private:
  friend class Housekeeper;
  std::atomic<double> due_{NEVER};
  Chore* next_;
};

// No chore runs while it lives. Its holder must not call `wake`.
struct Pause {
  Pause();
  ~Pause();
};

}  // namespace dm
