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
  // The thread has descriptors of its own, unless a chore that is due needs the program's.
  explicit Chore(bool needs_descriptors = false);

  // Makes it due now. False if the system refuses a thread.
  bool wake();
  // Likewise, but it also gives false where it would have to wait.
  bool try_wake();

 protected:
  // Gives the seconds until it is due again.
  virtual double work() = 0;

  // These two need a Pause. With a `word` it is also done whenever the thread wakes, which any
  // process can bring about through that word.
  void follow(std::atomic<u32>* word);
  void cancel() { due_ = NEVER; }

  // Whether the calling thread has the program's descriptors.
  static bool sees_descriptors();

 private:
  friend class Housekeeper;
  std::atomic<double> due_{NEVER};
  Chore* next_;
  const bool needs_descriptors_;
};

// It is told when the thread starts, and when it ends.
extern std::atomic<void (*)(bool running)> housekeeper_observer;

// No chore runs while it lives. Its holder must not call `wake`.
struct Pause {
  Pause();
  ~Pause();
};

}  // namespace dm
