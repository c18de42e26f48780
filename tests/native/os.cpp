// src/os/: failures of the system, and the housekeeper.
#include "check.hpp"
#include "os/range_set.hpp"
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

void a_range_set_matches_a_set_of_numbers() {
  std::mt19937 random(0);
  RangeSet set;
  bool has[64] = {};
  for (int step = 0; step < 5000; ++step) {
    Range range{random() % 64, 0};
    range.to = std::min<u64>(range.from + random() % 12, 64);
    u64 inside = std::count(has + range.from, has + range.to, true), listed = 0, gaps = 0;
    for (Range run : set.within(range)) listed += std::count(has + run.from, has + run.to, true);
    for (Range gap : set.gaps(range)) gaps += std::count(has + gap.from, has + gap.to, false);
    REQUIRE(set.size_within(range) == inside && listed == inside && gaps == range.size() - inside);
    bool adds = random() % 2;
    adds ? set.add(range) : set.remove(range);
    std::fill(has + range.from, has + range.to, adds);
    u64 runs = has[0];
    for (int at = 1; at < 64; ++at) runs += has[at] && !has[at - 1];
    REQUIRE(set.count() == runs && set.size() == u64(std::count(has, has + 64, true)));
  }
}

void sizes_round_as_printf_does() {
  for (u64 n = KiB; n < MiB; n += 8) {
    char text[32];
    std::snprintf(text, sizeof text, "%.2f KiB", double(n) / KiB);
    REQUIRE(format_size(n) == text);
  }
  REQUIRE(format_size(UNLIMITED) == "16.00 EiB" && format_size(3 * GiB / 2) == "1.50 GiB");
}

}  // namespace

int main() {
  a_range_set_matches_a_set_of_numbers();
  sizes_round_as_printf_does();
  a_failure_is_reported_once();
  chores_share_one_thread_that_ends_with_them();
  no_wake_is_lost_as_the_thread_ends();
  a_chore_goes_on_in_both_sides_of_a_fork();
}
