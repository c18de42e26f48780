// How large the process is, and how near its container is to a limit: cgroup v1, v2 or both.
#pragma once

#include "os/system.hpp"

namespace dm {

// 0 where the system does not say.
u64 resident_bytes();

// A limit on this process's cgroup, or on one above it.
struct ContainerLimit {
  u64 limit, kill_limit;  // they differ where the kernel only slows the group at the first
  bool version_1;
  char folder[768];

  // With the file cache, which the kernel would drop before it killed anyone.
  u64 charged() const;

  // Without it. This costs far more to read.
  u64 used() const;

  // What the group could still take once the kernel had reclaimed all that it can, with no swap.
  u64 room_before_kill() const;
};

struct ContainerLimits {
  // `root` is empty, but in the tests.
  explicit ContainerLimits(const char* root);

  // The lowest, if it is below the machine's memory. Of equal ones the outermost counts the most.
  const ContainerLimit* tightest() const;

  // How much of the machine's free swap this process's cgroup may use.
  u64 swap_room(u64 free_swap) const;

  // How many processes of this process's cgroup the OOM killer has ended, or of the machine if it
  // is in none. UNLIMITED if the kernel does not say.
  u64 oom_kills() const;

  static constexpr int MOST = 8;
  ContainerLimit limits[MOST];
  int count = 0;

 private:
  void add(const char* root, bool version_1, char* group);

  ContainerLimit own_{};  // the innermost cgroup that accounts for memory, with a limit or not
};

u64 machine_memory();

// Whether pages can be had now without the kernel killing a process for them. In doubt they can.
bool has_room_for_pages(u64 nbytes);

}  // namespace dm
