#include "os/thread.hpp"

#include <sched.h>

#include "os/system.hpp"

namespace dm {

bool separate_descriptors([[maybe_unused]] int kept) {
#ifdef __SANITIZE_THREAD__  // which takes equal numbers for one file
  return false;
#else
  constexpr long CLOSE_RANGE = 436, UNSHARE = 2;  // Linux 5.9; older C libraries lack the names
  if (syscall(CLOSE_RANGE, kept, ~0u, UNSHARE)) {
    if (unshare(CLONE_FILES)) return false;
    // The table is as large as it has to be. One is closed first, to leave room for the file.
    close(kept);
    u64 size = number_after(FileText<4 * KiB>("/proc/thread-self/status").text, "FDSize:");
    for (u64 each = kept; each < std::max<u64>(size, 1024); ++each) close(each);
  }
  // So that no file of ours gets the number of standard error.
  for (int next = kept; next >= 0 && next < STDERR_FILENO + 1; ++next)
    if (open("/dev/null", O_RDONLY) < 0) break;
  return true;
#endif
}

bool Budget::has_time() {
  double before = std::exchange(counted_until_, seconds_now());
  left_ = std::max(left_, std::min(left_ + share_ * (counted_until_ - before), most_));
  return left_ > 0;
}

void* BackgroundThread::begin(void* self) {
  pthread_setname_np(pthread_self(), NAME);
  auto& thread = *static_cast<BackgroundThread*>(self);
  return thread.run_(thread.argument_);
}

bool BackgroundThread::start(void* (*run)(void*), void* argument, u64 stack_size) {
  join();
  requests_ = 0;
  run_ = run;
  argument_ = argument;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_size);
  sigset_t all, before;  // signals are for the program's own threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int error = pthread_create(&thread_, &attributes, begin, this);
  joinable_ = !error;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  pthread_attr_destroy(&attributes);
  if (error) errno = error;
  return joinable_;
}

void BackgroundThread::stop(void (*wake_otherwise)()) {
  requests_ |= STOP;
  if (joinable_) wake_one(requests_);
  while (wake_otherwise && joinable_ && pthread_tryjoin_np(thread_, nullptr)) {
    wake_otherwise();
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  if (wake_otherwise) joinable_ = false;
  join();
}

void BackgroundThread::wake() {
  requests_ |= WAKE;
  wake_one(requests_);
}

void BackgroundThread::sleep(double seconds) {
  sleep_while(requests_, 0, seconds);
  requests_ &= ~WAKE;
}

void BackgroundThread::join() {
  if (std::exchange(joinable_, false)) pthread_join(thread_, nullptr);
}

}  // namespace dm
