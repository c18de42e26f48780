#include "os/thread.hpp"

namespace dm {

bool Budget::has_time() {
  double before = std::exchange(counted_until_, seconds_now());
  left_ = std::max(left_, std::min(left_ + share_ * (counted_until_ - before), most_));
  return left_ > 0;
}

bool BackgroundThread::start(void* (*run)(void*), void* argument, u64 stack_size) {
  join();
  requests_ = 0;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, stack_size);
  sigset_t all, before;  // signals are for the program's own threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int error = pthread_create(&thread_, &attributes, run, argument);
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
