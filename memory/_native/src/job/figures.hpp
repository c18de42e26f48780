// The figures of a job at one moment, as JSON and in words.
#pragma once

#include "job/spill_figures.hpp"
#include "os/processes.hpp"

namespace dm {

struct ProcessFigures {
  u32 pid = 0;
  std::string name;
  bool joined = false;
  u64 allocated = 0, pool = 0, shared = 0, mapped_files = 0, other = 0, arrow = UNLIMITED;
  u64 used = 0, copied = 0;

  // For a recording alone.
  u64 heap = 0;       // its anonymous pages outside the pool, whether or not others have them too
  u64 own = 0;        // the anonymous pages that would be free without it
  u64 inherited = 0;  // the part of `allocated` that is its parent's
  double busy = 0;    // the seconds in which it has done anything

  std::vector<std::pair<std::string, Mappings::File>> files;  // the largest, and the most written

  u64 resident() const { return pool + shared + mapped_files + other; }
};

struct JobFigures {
  double time = 0;  // seconds since the job began
  u64 used = 0, peak = 0, limit = UNLIMITED, soft_limit = UNLIMITED;
  std::vector<ProcessFigures> processes;
  std::vector<std::pair<const char*, u64>> container;  // what counts beside the processes
  SpillFigures spill;

  // The smallest processes are left out if it would be longer than `most` bytes.
  std::string json(u64 most = UNLIMITED) const;

  // What a recording has besides, by pid.
  std::string details_json() const;

  // Sentences about the largest parts of `used` that no limit can refuse.
  std::string describe_unrefusable() const;

  // For a refusal's message.
  std::string describe(bool is_overgrown) const;
};

}  // namespace dm
