// A row of the job's table: filling it from a sample, bringing it up to date, and reading it.
#pragma once

#include "pool/host_pages.hpp"
#include "job/job_table.hpp"
#include "os/processes.hpp"

namespace dm {

// From now on the row's changes count from these counters.
void set_baseline(JobRow& row, const ProcessCounters& now, u64 pool_rss);

// It costs a few milliseconds, and about five more for each GiB. Only a process itself can tell
// which mappings are its pool's.
void sample_row(JobRow& row);

// The counters do not say whether new private pages are the pool's. But no more of them are than
// it has committed, and it keeps those that it had unless it has shrunk.
//
// Gives the bytes that the estimate may be off by: in mapped files, shared memory, and inherited
// pages that have been copied.
u64 estimate_row(JobRow& row);

struct ProcessFigures {
  u32 pid;
  std::string name;
  u64 allocated, pool, shared, mapped_files, other, arrow;
  std::vector<std::pair<std::string, u64>> files;

  u64 resident() const { return pool + shared + mapped_files + other; }
};

struct JobFigures {
  u64 used = 0, peak = 0, limit = UNLIMITED, cached = 0;
  std::vector<ProcessFigures> processes;
};

JobFigures read_figures(JobTable& table);

}  // namespace dm
