// The supervisor's end of the members' channels.
#pragma once

#include <map>
#include <vector>

#include "job/table.hpp"

namespace dm {

class Drain {
 public:
  // What one member has sent since the last time.
  struct Load {
    u64 serial = 0;  // it counts the members from 1
    u32 pid = 0;
    std::string name, events, notes;
    u64 count = 0, lost = 0;
    bool is_last = false;
  };

  explicit Drain(std::shared_ptr<JobFile> file) : file_(std::move(file)) {}

  // Waits until a member's ring is filling up, or for this long.
  void wait(double seconds);
  void wake() { file_->table().hub.ring(); }
  std::vector<Load> take();

  // The largest sites of each member's heap.
  struct Holding {
    u32 pid;
    std::string site;
    u64 bytes;
  };
  std::vector<Holding> heaps() const;

  // The members record no more.
  void close();

 private:
  const std::shared_ptr<JobFile> file_;
  std::map<u32, Area> areas_;  // by row
  u32 bell_ = 0;
};

}  // namespace dm
