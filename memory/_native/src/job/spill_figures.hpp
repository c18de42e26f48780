// What a job has spilled: the counts in its table, and their figures at one moment.
#pragma once

#include <string>
#include <vector>

#include "os/disk.hpp"

namespace dm {

// In the table, so it has no lock.
struct SpillCounts {
  static constexpr u32 LINES = 256;

  struct Line {
    std::atomic<u64> key;  // a hash of the text. 0: the entry is free.
    std::atomic<u64> nbytes;
    std::atomic<bool> has_text;
    char text[320];
  };

  void add(std::string_view line, u64 nbytes);

  std::atomic<u64> total, peak;
  std::atomic<u64> read_before, written_before;  // the job's traffic, until the first spill
  std::atomic<u64> read;
  Line lines[LINES];
};

struct SpillFigures {
  SpillFigures() = default;
  // `traffic` is that of the job's processes, ever.
  SpillFigures(std::string folder, SpillCounts& counts, u64 current, const DiskTraffic& traffic);

  // Null for a job that may not spill.
  std::string json() const;

  std::string folder;
  u64 current = 0, peak = 0, total = 0, read = 0, written = 0;
  std::vector<std::pair<std::string, u64>> lines;  // the largest first
};

}  // namespace dm
