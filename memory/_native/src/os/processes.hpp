// What /proc says about a process: its counters and its mappings.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "os/system.hpp"

namespace dm {

inline std::string process_folder(u32 pid) { return "/proc/" + std::to_string(pid); }

// As /proc numbers this process, which in a PID namespace is not `getpid()`. 0 if it does not.
u32 own_pid_in_proc();

// These need no descriptor. They tell apart the mounts of /proc, and the PID namespaces.
u64 proc_mount();
u64 pid_namespace(const std::string& folder = "/proc/self");

// Its command's name, or for Python its script's.
std::string process_name(u32 pid);

// gVisor gives no process its share of a page: all its figures are RSS.
bool is_gvisor();

// From its file `stat`. A process that is gone has the state 0.
struct ProcessState {
  ProcessState() = default;
  explicit ProcessState(u32 pid);

  bool is_stopped() const { return state == 'T' || state == 't'; }

  char state = 0;
  u32 parent = 0, threads = 0;
  bool has_executed = true;
  u64 faults = 0, ticks = 0;  // the second is its time on a processor
  u64 started = 0;            // with the pid, it names the process for good
  u64 stack = 0;              // an address, which changes at an exec
};

// With those from its file `status`. They cost the kernel no walk of the page tables.
struct ProcessCounters : ProcessState {
  ProcessCounters() = default;
  explicit ProcessCounters(u32 pid);

  bool has_ended() const { return !state || ((state == 'Z' || state == 'X') && threads <= 1); }

  u64 size = 0, anonymous = 0, shared = 0, files = 0, page_tables = 0;  // bytes, as RSS counts them
  u64 handled_signals = 0;  // a bit for each that it catches or blocks
  u64 wakes = 0;            // how often its first thread has slept
  u32 inner_pid = 0;        // what its `getpid()` gives
};

// A process's memory by kind. PSS gives each page in equal shares to those who map it. Reading it
// costs a few milliseconds, and about five more for each GiB.
struct Mappings {
  struct File {
    u64 resident = 0, written = 0;  // a private mapping's written pages are copies
  };

  Mappings() = default;
  // `is_pool(address)` tells the pool's own mappings.
  Mappings(u32 pid, const std::function<bool(u64)>& is_pool);

  bool is_readable = false;
  u64 pool = 0, shared = 0, mapped_files = 0, other = 0;  // PSS
  u64 anonymous = 0;  // the PSS of what is in no file, and was not given back with MADV_FREE
  u64 lazily_freed = 0;
  u64 pool_rss = 0, anonymous_rss = 0;
  u64 pool_shared = 0;  // the part of `pool_rss` that other processes have too
  u64 other_own = 0;    // its anonymous pages outside the pool that no other process has
  std::map<std::string, File> files;
  std::set<std::string> anonymous_files;  // the paths of its memfds
};

}  // namespace dm
