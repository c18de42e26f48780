#include "job/job_limit.hpp"

namespace dm {

bool (*is_member_alive)(JobRow&) = nullptr;

__thread bool (*while_waiting)() = nullptr;

bool remove_dead(JobTable& table) {
  bool any = false;
  for (u32 i = 0; i < table.member_count; ++i)
    if (u32 pid = table.members[i].pid; pid && !is_member_alive(table.members[i]))
      any |= table.members[i].pid.compare_exchange_strong(pid, 0);
  return any;
}

// Returns once every member has answered, or after some seconds. It needs no interpreter lock,
// and neither do the threads that answer.
static void run_round(JobTable& table, bool drop_caches, bool again = true) {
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
      if (while_waiting && !while_waiting()) return;
      double waited = seconds_now() - began;
      if (waited > 5 || (waited > 0.02 && ProcessCounters(row.pid).is_stopped())) break;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
  // The others may have sampled their shares before a death, or after it.
  if (remove_dead(table) && job_table == &table && again) return run_round(table, false, false);
  table.note_peak();
}

static std::string describe_growth(const JobFigures& job) {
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

void sample_job(JobTable& table) {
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
static std::string describe_job(JobTable& table) {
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

//  Whether the job's limit is what refused this thread's last claim.
static __thread bool refused_by_job = false;

// A claim is entered before the rows are added up, so of two at once at least one sees the other.
class JobGate final : public Gate {
 public:
  bool claim(Pool& pool, Claim& claim) override {
    JobInUse job;
    if (!job.table()) return true;
    JobRow& row = *own_row;
    claim = {std::min(claim.nbytes, u64{1} << 52), job.table(), &row};
    refused_by_job = false;
    try {
      refused_by_job = !make_room(pool, *job.table(), row, claim.nbytes);
    } catch (const std::bad_alloc&) {
      return false;
    }
    if (!refused_by_job) ++job_users;
    return !refused_by_job;
  }

  void end_claim(const Claim& claim) override {
    if (!claim.table) return;
    static_cast<JobRow*>(claim.row)->claimed -= claim.nbytes;
    static_cast<JobTable*>(claim.table)->note_peak();
    --job_users;
  }

  bool explain(u64& limit, std::string& details) override {
    JobInUse job;
    if (!std::exchange(refused_by_job, false) || !job.table()) return false;
    limit = job.table()->limit;
    details = describe_job(*job.table());
    return true;
  }

  u64 headroom() override {
    constexpr u64 SLACK = 4 * MiB;  // a pool commits a little more than it is asked for
    JobInUse in_use;
    if (!in_use.table() || in_use.table()->limit == UNLIMITED) return UNLIMITED;
    sample_job(*in_use.table());
    JobFigures job = read_figures(*in_use.table());
    return job.limit == UNLIMITED ? UNLIMITED : minus(job.limit + job.cached, job.used + SLACK);
  }

 private:
  static bool make_room(Pool& pool, JobTable& table, JobRow& row, u64 nbytes) {
    if (nbytes >= 16 * MiB) estimate_row(row);
    u64 shortage = try_once(table, row, nbytes);
    if (shortage && pool.heaps && purge(pool, shortage)) shortage = try_once(table, row, nbytes);
    // Only a job that has no room even without the other claims is full.
    for (int round = 0; shortage && round < 4; ++round) {
      run_round(table, true);
      shortage = try_once(table, row, nbytes);
      if (shortage && table.used() + nbytes > table.limit) break;
    }
    return !shortage;
  }

  static u64 try_once(JobTable& table, JobRow& row, u64 nbytes) {
    row.claimed += nbytes;
    u64 shortage = table.limit == UNLIMITED ? 0 : minus(table.used(true), table.limit);
    if (shortage) row.claimed -= nbytes;
    return shortage;
  }
};

void open_job_gate() {
  static JobGate gate;
  set_gate(&gate);
}

}  // namespace dm
