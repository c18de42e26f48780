// What a member does between rounds. As the leader it follows all processes by their cheap
// counters, and calls a round when those no longer tell enough. It also keeps the figures of the
// job's peak, and writes them to the journal.
#pragma once

#include "os/housekeeper.hpp"
#include "job/job_limit.hpp"
#include "record/journal.hpp"

namespace dm {

// For the leader: enters the Python descendants that are not members, and samples them.
bool update_guests(JobTable& table, bool sample);

class JobWatch {
 public:
  explicit JobWatch(JobTable& table) : table_(table), joined_(table.joined) {}

  // Gives the seconds until the next look.
  double lead();

  // `fullest` is replaced if the job holds more now.
  void observe(JobFigures& fullest, std::mutex& guard);

  // `used` counts pages before they are written, so among equals the more resident moment wins.
  static void keep_fuller(JobFigures& fullest, JobFigures&& job);
  static void write_to_journal(const JobFigures& job);

 private:
  // Ten times a second at most, unless it is a new peak, and once a second at least.
  void write_if_changed(const JobFigures& job);

  JobTable& table_;
  Budget routine_{0.004, 0.1}, urgent_{0.05, 0.5};
  u32 joined_;
  bool stale_ = false;  // processes have come or gone, and their shares have changed
  u64 last_doubt_ = 0, written_ = 0, highest_ = 0;
  double next_search_ = 0, written_at_ = 0;
};

}  // namespace dm
