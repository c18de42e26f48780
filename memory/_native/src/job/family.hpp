// Which processes descend from some others. It goes through /proc and looks at each new process
// once, since the files `children` cost a read for every thread, and not every kernel has them.
#pragma once

#include <unordered_map>

#include "os/processes.hpp"

namespace dm {

class Family {
 public:
  void add(u32 pid) { pids.insert(pid); }

  // It returns at once if no process has been started since the last search. False without /proc.
  bool search();

  std::set<u32> pids;  // its user takes out those that have ended

 private:
  std::unordered_map<u32, u64> strangers_;  // the inodes of their folders, by pid
  u64 last_pid_ = 0;
  int searches_left_ = 0;
};

}  // namespace dm
