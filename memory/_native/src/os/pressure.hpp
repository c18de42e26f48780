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

  // What the group could still take once the kernel had reclaimed and swapped all that it can.
  u64 room_before_kill(u64 free_swap) const;
};

struct ContainerLimits {
  // `root` is empty, but in the tests.
  explicit ContainerLimits(const char* root);

  static constexpr int MOST = 8;
  ContainerLimit limits[MOST];
  int count = 0;

 private:
  // In a container the group's own folder may be mounted as the top one, so all are tried.
  void add(const char* root, bool version_1, char* group);
};

// Whether pages can be had now without the kernel killing a process for them. In doubt they can.
bool has_room_for_pages(u64 nbytes);

}  // namespace dm
