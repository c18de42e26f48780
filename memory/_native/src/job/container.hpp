// What counts against the container around a job, and cannot be reclaimed.
#pragma once

#include <optional>

#include "os/pressure.hpp"

namespace dm {

struct ContainerUse {
  u64 anonymous = 0, shared = 0, locked_files = 0;
  u64 kernel = UNLIMITED;  // where it cannot be told from the kernel's caches
};

class Container {
 public:
  // A cgroup with a limit below the machine's memory, or else gVisor's sandbox, if there is one.
  explicit Container(const char* root = "");

  // Whether a job with this limit has all of it to itself. Up to half of it is taken for a share,
  // as each of several ranks has, and then what the others use is not the job's concern.
  bool is_all_for(u64 job_limit) const;

  std::optional<ContainerUse> use() const;
  // With the file cache. It is far quicker to read, and 0 outside a cgroup with a limit.
  u64 charged() const { return *group_.folder ? group_.charged() : 0; }

  const ContainerLimits limits;
  const bool is_sandbox;
  const u64 size;  // or the machine's

 private:
  ContainerLimit group_{};  // with no folder if there is none
};

}  // namespace dm
