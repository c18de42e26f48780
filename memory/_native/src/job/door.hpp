// How a descendant gets its job's file. It opens the watch's descriptor through /proc. Where it
// may not, as another user or under another /proc, it asks at a socket that has no path.
#pragma once

#include <functional>

#include "job/table.hpp"

namespace dm {

struct JobAddress {
  u32 pid = 0;
  u64 started = 0;
  u32 thread = 0;  // with the descriptor; 0 if they are not known
  int descriptor = -1;
};

// Null on failure, with the cause in errno.
std::shared_ptr<JobFile> reach_job(const JobAddress& address);

class Door {
 public:
  // It takes over the descriptor, which may be -1.
  Door(const JobTable& table, int descriptor);
  ~Door();
  Door(const Door&) = delete;

  // Gives the file to those who wait at the socket, if `is_in_job(pid)`.
  void answer(const std::function<bool(u32)>& is_in_job) const;

  const JobAddress address;

 private:
  int socket_ = -1;
};

}  // namespace dm
