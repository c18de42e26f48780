// What happens around a fork.
#pragma once

#include "capture.hpp"
#include "job.hpp"

namespace dm {

// The host's cache goes back first. The child then has nothing to copy, the parent is spared
// copy-on-write faults on it, and no purger has to be restarted. Then every lock is taken, in the
// order that all threads take them, so that the child inherits none held and nothing half done.
inline void before_fork() {
  purger.mutex.lock();
  purger.stop();
  if (purger.pool()) release_cached(*purger.pool(), UNLIMITED);
  capture_mutex.lock();
  debugger.mutex.lock();
  journal.mutex.lock();
  census.mutex.lock();
  stacks.mutex.lock();
  Lock::mutex().lock();
  membership.before_fork();
}

inline void after_fork(bool in_child) {
  if (in_child) membership.detach_in_child(), census.after_fork_in_child(), tag_readers = 0;
  Lock::mutex().unlock();
  stacks.mutex.unlock();
  census.mutex.unlock();
  if (in_child) journal.after_fork_in_child();
  journal.mutex.unlock();
  debugger.mutex.unlock();
  capture_mutex.unlock();
  purger.resume();
  purger.mutex.unlock();
}

// A child's handlers run in this order, and those before a fork in the opposite one.
inline void guard_forks() {
  pthread_atfork(before_fork, [] { after_fork(false); }, [] { after_fork(true); });
  pthread_atfork(before_shared_fork, after_shared_fork_in_parent, after_shared_fork_in_child);
  pthread_atfork(nullptr, nullptr, [] { membership.rejoin_in_child(); });
}

}  // namespace dm
