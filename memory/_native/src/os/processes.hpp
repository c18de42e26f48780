// What /proc says about a process: its mappings, its cheap counters and its children.
#pragma once

#include <dirent.h>

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "os/system.hpp"

namespace dm {

inline std::string process_folder(u32 pid) { return "/proc/" + std::to_string(pid); }

std::string process_command(u32 pid);

// These cost the kernel no walk of the page tables.
struct ProcessCounters {
  explicit ProcessCounters(u32 pid);

  bool is_stopped() const { return state == 'T' || state == 't'; }
  bool has_ended() const { return !private_rss && !file_rss; }

  u64 private_rss, file_rss, faults;  // shared memory counts as a file
  double started;                     // seconds after boot
  bool has_executed;
  char state = 0;
};

// A process's memory by kind. PSS gives each page in equal shares to those who map it.
class Mappings {
 public:
  // `is_pool(address)` tells the pool's own mappings.
  Mappings(u32 pid, const std::function<bool(u64)>& is_pool);

  u64 pool = 0, shared = 0, mapped_files = 0, other = 0;  // PSS
  u64 unreclaimable = 0;  // all but the pages that the kernel can read from a file again
  u64 pool_rss = 0, private_rss = 0, shared_rss = 0;
  std::map<std::string, u64> files;

 private:
  struct Mapping {
    u64 address = 0;
    std::string path, device;
    u64 rss = 0, pss = 0, anonymous = 0, dirty_pss = UNLIMITED;
  };

  void add_memory_device(const char* decimal);
  void read_field(const char* line);
  bool is_shared_memory(const Mapping& each) const;
  void add_mapping(const std::function<bool(u64)>& is_pool);

  Mapping last_;
  std::set<std::string> memory_devices_;
};

bool maps_anonymous_file(u32 pid, u64 inode);
std::vector<u32> children_of(u32 pid);
bool runs_python(u32 pid);

inline double seconds_since_boot() { return std::atof(FileText<>("/proc/uptime").text); }

}  // namespace dm
