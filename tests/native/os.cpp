// src/os/: failures of the system, and the housekeeper.
#include "check.hpp"
#include "os/shared_file.hpp"

namespace {

int thread_count() {
  return number_after(FileText<4 * KiB>("/proc/self/status").text, "Threads:\t");
}

struct Countdown final : Chore {
  std::atomic<int> left{0};
  std::atomic<pthread_t> thread{};

  double work() override {
    thread = pthread_self();
    return left > 0 && --left ? 0.001 : NEVER;
  }
};

Countdown first, second;

void chores_share_one_thread_that_ends_with_them() {
  on_threads(1, [](unsigned) {});  // a sanitizer starts one of its own with the first
  int before = thread_count();
  first.left = 1 << 30;
  second.left = 5;
  REQUIRE(first.wake() && second.wake());
  REQUIRE(eventually([] { return !second.left; }));
  REQUIRE(first.thread == second.thread);
  {
    Pause pause;
    int paused_at = first.left;
    usleep(20'000);
    REQUIRE(first.left == paused_at);
    first.left = 3;
  }
  REQUIRE(eventually([&] { return !first.left && thread_count() <= before; }));
}

void no_wake_is_lost_as_the_thread_ends() {
  for (int turn = 0; turn < 2000; ++turn) {
    first.left = 1;
    REQUIRE(first.wake());
    for (double end = seconds_now() + 20; first.left;) REQUIRE(seconds_now() < end);
  }
}

void a_chore_goes_on_in_both_sides_of_a_fork() {
  auto goes_on = [] {
    int before = first.left;
    REQUIRE(eventually([=] { return first.left < before; }));
  };
  first.left = 1 << 30;
  first.wake();
  REQUIRE(in_child(goes_on).second);
  goes_on();
  Pause pause;
  first.left = 1;
}

void a_failure_is_reported_once() {
  auto [said, ended_well] = in_child([] {
    for (int i = 0; i < 2; ++i) unmap({1, SYSTEM_PAGE});
    SharedFile closed(999);
    REQUIRE(closed.descriptor() < 0 && !closed.extend(SYSTEM_PAGE).size());
  });
  REQUIRE(ended_well && std::count(said.begin(), said.end(), '\n') == 2);
  REQUIRE(said.find("munmap failed") < said.find("fstat failed"));
}

}  // namespace

int main() {
  a_failure_is_reported_once();
  chores_share_one_thread_that_ends_with_them();
  no_wake_is_lost_as_the_thread_ends();
  a_chore_goes_on_in_both_sides_of_a_fork();
}
