// What the native tests share. They have no Python, and .ci/sanitize runs them under each
// sanitizer.
#pragma once

#include <sys/wait.h>

#include <functional>
#include <random>

#include "hooks/hooks.hpp"
#include "pool/verify.hpp"

#define REQUIRE(condition) ((condition) ? void() : dm::fail_assert(#condition, __FILE__, __LINE__))

using namespace dm;

inline void require_sound(Ledger& ledger) {
  if (const char* fault = verify(ledger)) fail_assert(fault, __FILE__, __LINE__);
}

// Calls `work(number)` on so many threads at once.
inline void on_threads(unsigned count, const std::function<void(unsigned)>& work) {
  std::vector<std::thread> team;
  for (unsigned number = 0; number < count; ++number) team.emplace_back(work, number);
  for (std::thread& thread : team) thread.join();
}

inline bool eventually(const std::function<bool()>& is_true) {
  for (double end = seconds_now() + 20; !is_true(); usleep(500))
    if (seconds_now() > end) return false;
  return true;
}

// What a forked child says on standard error, and whether it ended well.
inline std::pair<std::string, bool> in_child(const std::function<void()>& work) {
  int ends[2], status = 0;
  REQUIRE(!pipe(ends));
  pid_t child = fork();
  if (!child) {
    dup2(ends[1], STDERR_FILENO);
    work();
    _exit(0);
  }
  close(ends[1]);
  std::string said;
  for (char c; read(ends[0], &c, 1) == 1;) said += c;
  close(ends[0]);
  waitpid(child, &status, 0);
  return {said, !status};
}

inline bool dies_saying(const char* text, const std::function<void()>& work) {
  auto [said, ended_well] = in_child(work);
  return !ended_well && said.find(text) != std::string::npos;
}

struct HostPlace {
  Ledger ledger{"cpu", Memory::Private};
  HostPages pages{HugePages::Auto};
  Pool* pool = open_pool(ledger, &pages, true, 0, 64, false);

  ~HostPlace() { REQUIRE(destroy_pool(pool)); }
};
