// Rounds, in which all processes of a job take a fresh sample, and the limit that rests on them.
#pragma once

#include <optional>

#include "job_figures.hpp"
#include "purge.hpp"

namespace dm {

// Set by job.hpp: whether a member lives, and what the job's own thread does while it waits.
inline bool (*is_member_alive)(JobRow&) = nullptr;
inline thread_local void (*while_waiting)() = nullptr;

// True if a member has died.
inline bool remove_dead(JobTable& table) {
  bool any = false;
  for (u32 i = 0; i < table.member_count; ++i)
    if (u32 pid = table.members[i].pid; pid && !is_member_alive(table.members[i]))
      any |= table.members[i].pid.compare_exchange_strong(pid, 0);
  return any;
}

// Returns once every member has answered, or after some seconds. It needs no interpreter lock,
// and neither do the threads that answer.
inline void run_round(JobTable& table, bool drop_caches, bool again = true) {
  table.round_began = seconds_now();
  u32 number = table.round;
  do {
    if (drop_caches) raise_to(table.drop_round, number + 1);
  } while (!table.round.compare_exchange_weak(number, number + 1));
  wake_all_processes(table.round);
  double began = seconds_now();
  for (u32 i = 0; i < table.member_count; ++i) {
    JobRow& row = table.members[i];
    while (row.pid && row.answered <= number && is_member_alive(row) && job_table == &table) {
      if (while_waiting) while_waiting();
      double waited = seconds_now() - began;
      if (waited > 5 || (waited > 0.02 && ProcessCounters(row.pid).is_stopped())) break;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
  // The others may have sampled their shares before a death, or after it.
  if (remove_dead(table) && job_table == &table && again) return run_round(table, false, false);
  table.note_peak();
}

inline std::string describe_growth(const JobFigures& job) {
  u64 total = 0;
  const ProcessFigures* most = nullptr;
  for (const ProcessFigures& each : job.processes) {
    total += each.other;
    if (!most || each.other > most->other) most = &each;
  }
  if (!most) return "";
  return format_size(total) +
         " is other memory, such as Python objects, which cannot be refused. " + "The most, " +
         format_size(most->other) + ", is in process " + std::to_string(most->pid) + " (" +
         most->name + ").";
}

// A round, and the warning if the job is past its limit even without its caches.
inline void sample_job(JobTable& table) {
  run_round(table, false);
  if (table.used() <= table.limit) return;
  run_round(table, true);
  JobFigures job = read_figures(table);
  if (job.used <= job.limit || table.overgrown.exchange(true)) return;
  dprintf(STDERR_FILENO, "memory: warning: the job has grown to %s, past its limit of %s. %s\n",
          format_size(job.used).c_str(), format_size(job.limit).c_str(),
          describe_growth(job).c_str());
}

// For a refusal's message.
inline std::string describe_job(JobTable& table) {
  constexpr std::size_t MOST = 12;
  JobFigures job = read_figures(table);
  std::string text = "\nWith all caches dropped the job uses " + format_size(job.used) + ". ";
  if (table.overgrown) text += "Growth that could not be refused has taken it past the limit. ";
  text += describe_growth(job) + " The processes:";
  std::stable_sort(job.processes.begin(), job.processes.end(),
                   [](auto& a, auto& b) { return a.resident() > b.resident(); });
  for (std::size_t i = 0; i < std::min(MOST, job.processes.size()); ++i) {
    const ProcessFigures& each = job.processes[i];
    text += "\n  " + std::to_string(each.pid) + " (" + each.name +
            "): " + format_size(each.allocated) + " allocated; resident " + format_size(each.pool) +
            " pool, " + format_size(each.shared) + " shared, " + format_size(each.mapped_files) +
            " mapped files, " + format_size(each.other) + " other";
  }
  if (job.processes.size() > MOST)
    text += "\n  and " + std::to_string(job.processes.size() - MOST) + " more";
  return text;
}

// Whether the job's limit is what refused this thread's last claim.
inline thread_local bool refused_by_job = false;

// Room in the job for pages that a pool is about to commit and count. Made without the lock.
//
// A claim is entered before the rows are added up, so of two at once at least one sees the other.
class JobClaim {
 public:
  JobClaim(Pool& pool, u64 nbytes) {
    if (!nbytes || !pool.counts_in_job() || !job_table) return;
    if ((table_ = job_.emplace().table())) granted_ = make(pool, nbytes);
  }

  ~JobClaim() {
    if (!table_ || !granted_) return;
    row_->claimed -= nbytes_;
    table_->note_peak();
  }

  JobClaim(const JobClaim&) = delete;
  explicit operator bool() const { return granted_; }

 private:
  DM_SLOW_PATH bool make(Pool& pool, u64 nbytes) try {
    row_ = own_row, nbytes_ = std::min(nbytes, u64{1} << 52), refused_by_job = false;
    if (nbytes >= 16 * MiB) estimate_row(*row_);
    u64 shortage = try_once();
    if (shortage && pool.heaps && purge(pool, shortage)) shortage = try_once();
    // Only a job that has no room even without the other claims is full.
    for (int round = 0; shortage && round < 4; ++round) {
      run_round(*table_, true);
      if ((shortage = try_once()) && table_->used() + nbytes_ > table_->limit) break;
    }
    return !(refused_by_job = shortage);
  } catch (const std::bad_alloc&) {
    return false;
  }

  u64 try_once() {
    row_->claimed += nbytes_;
    u64 shortage = table_->limit == UNLIMITED ? 0 : minus(table_->used(true), table_->limit);
    if (shortage) row_->claimed -= nbytes_;
    return shortage;
  }

  std::optional<JobInUse> job_;
  JobTable* table_ = nullptr;
  JobRow* row_ = nullptr;
  u64 nbytes_ = 0;
  bool granted_ = true;
};

}  // namespace dm
