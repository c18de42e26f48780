#include "job/family.hpp"

#include <dirent.h>

#include <utility>

namespace dm {

bool Family::search() {
  FileText<> load("/proc/loadavg");
  const char* last_field = std::strrchr(load.text, ' ');
  u64 last_pid = last_field ? parse_number(last_field + 1, 0) : 0;
  // Twice, since a process gets its number a moment before its folder.
  if (!last_pid || std::exchange(last_pid_, last_pid) != last_pid) searches_left_ = 2;
  if (!searches_left_) return true;
  DIR* folder = opendir("/proc");
  if (!folder) return false;
  --searches_left_;

  struct Newcomer {
    u32 pid;
    u64 inode;
  };
  std::multimap<u32, Newcomer> newcomers;  // by their parents
  std::unordered_map<u32, u64> strangers{{0, 0}};
  while (dirent* entry = readdir(folder)) {
    u32 pid = parse_number(entry->d_name, 0);
    if (!pid || pids.count(pid)) continue;
    if (auto known = strangers_.find(pid);
        known != strangers_.end() && known->second == entry->d_ino)
      strangers.insert(*known);
    else if (ProcessState state(pid); state.state)
      newcomers.emplace(state.parent, Newcomer{pid, entry->d_ino});
  }
  closedir(folder);

  // One whose parent has just ended stays unknown, and has another parent at the next search.
  for (bool found = true; std::exchange(found, false);)
    for (auto at = newcomers.begin(); at != newcomers.end();) {
      auto [parent, each] = *at;
      bool is_known = pids.count(parent) || strangers.count(parent);
      if (pids.count(parent))
        pids.insert(each.pid);
      else if (is_known)
        strangers.emplace(each.pid, each.inode);
      at = is_known ? newcomers.erase(at) : std::next(at);
      found |= is_known;
    }
  strangers_ = std::move(strangers);
  return true;
}

}  // namespace dm
