#include "os/housekeeper.hpp"

#include "os/fork.hpp"

namespace dm {

std::atomic<void (*)(bool)> housekeeper_observer{[](bool) {}};
// The thread, while it has descriptors of its own. A thread-local would cost it a malloc.
static std::atomic<pthread_t> separate_thread{};

static bool has_own_descriptors() { return separate_thread == pthread_self(); }

class Housekeeper {
 public:
  Mutex control;  // guards starting and stopping the thread. Taken before `working`.
  Mutex working;  // held while chores run
  BackgroundThread thread;
  std::atomic<bool> running{false};
  std::atomic<Chore*> chores{nullptr};
  Chore* follower = nullptr;
  std::atomic<std::atomic<u32>*> followed{nullptr};

  // With `control` held.
  bool start_or_wake() {
    bool separate = !needs_descriptors();
    if (is_separate_ && !separate) stop();
    if (running.exchange(true)) {
      thread.wake();
      wake_on_followed();
    } else {
      is_separate_ = separate;
      if (!thread.start(run, this)) return running = false;
    }
    housekeeper_observer.load()(true);
    return true;
  }

  // With `control` held.
  void stop();

  void wake_on_followed() {
    if (std::atomic<u32>* word = followed) wake_all_processes(*word);
  }

  double next_due() const {
    double next = Chore::NEVER;
    for (Chore* chore = chores; chore; chore = chore->next_)
      next = std::min<double>(next, chore->due_);
    return next;
  }

 private:
  bool needs_descriptors() const {
    for (Chore* chore = chores; chore; chore = chore->next_)
      if (chore->needs_descriptors_ && chore->due_ != Chore::NEVER) return true;
    return false;
  }

  static void* run(void* self) {
    auto& keeper = *static_cast<Housekeeper*>(self);
    if (keeper.is_separate_ && separate_descriptors(0)) separate_thread = pthread_self();
    while (!keeper.thread.is_stopping() && keeper.work_and_sleep()) continue;
    separate_thread = pthread_t{};
    return nullptr;
  }

  // False if the thread should end.
  bool work_and_sleep() {
    std::atomic<u32>* word;
    u32 seen = 0;
    housekeeper_observer.load()(true);
    {
      std::lock_guard<Mutex> held(working);
      if ((word = followed)) seen = *word;
      for (Chore* chore = chores; chore; chore = chore->next_)
        if (chore == follower || seconds_now() >= chore->due_) do_chore(*chore);
    }
    double pause = next_due() - seconds_now();
    if (pause == Chore::NEVER) {
      housekeeper_observer.load()(false);
      running = false;
      return next_due() != Chore::NEVER && !running.exchange(true);  // one was woken meanwhile
    }
    if (pause <= 0)
      std::this_thread::yield();  // for a Pause
    else if (!word)
      thread.sleep(pause);
    else if (!thread.take_request())
      sleep_while(*word, seen, pause, true);
    return true;
  }

  static void do_chore(Chore& chore) {
    if (chore.needs_descriptors_ && has_own_descriptors()) return;  // a restart is on its way
    double unwoken = chore.due_ = Chore::NEVER, pause = chore.work();
    chore.due_.compare_exchange_strong(unwoken, seconds_now() + pause);
  }

  std::atomic<bool> is_separate_{false};
};

static Housekeeper housekeeper;

void Housekeeper::stop() {
  thread.stop([] { housekeeper.wake_on_followed(); });
  running = false;
  housekeeper_observer.load()(false);
}

static void before_fork() {
  housekeeper.control.lock();
  housekeeper.stop();
  housekeeper.working.lock();
}

static void after_fork(bool) {
  housekeeper.working.unlock();
  if (housekeeper.next_due() != Chore::NEVER) housekeeper.start_or_wake();
  housekeeper.control.unlock();
}

static ForkHandlers fork_handlers(ForkStage::Housekeeper, before_fork, after_fork);

Chore::Chore(bool needs_descriptors)
    : next_(housekeeper.chores), needs_descriptors_(needs_descriptors) {
  housekeeper.chores = this;
}

bool Chore::wake() {
  std::lock_guard<Mutex> held(housekeeper.control);
  due_ = 0;
  return housekeeper.start_or_wake();
}

bool Chore::try_wake() {
  std::unique_lock<Mutex> held(housekeeper.control, std::try_to_lock);
  if (!held) return false;
  due_ = 0;
  return housekeeper.start_or_wake();
}

void Chore::follow(std::atomic<u32>* word) {
  housekeeper.follower = word ? this : nullptr;
  housekeeper.followed = word;
}

bool Chore::sees_descriptors() { return !has_own_descriptors(); }

Pause::Pause() { housekeeper.working.lock(); }
Pause::~Pause() { housekeeper.working.unlock(); }

}  // namespace dm
