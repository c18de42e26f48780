#include "job/job_watch.hpp"

namespace dm {

bool update_guests(JobTable& table, bool sample) {
  std::set<u32> members, known;
  for (u32 i = 0; i < table.member_count; ++i) members.insert(table.members[i].pid);
  for (u32 i = 0; i < table.guest_count; ++i)
    if (JobRow& row = table.guests()[i]; row.pid) {
      if (members.count(row.pid) || ProcessCounters(row.pid).has_ended() || !runs_python(row.pid))
        row.pid = 0;
      else if (sample)
        sample_row(row);
    }
  std::vector<u32> parents;
  table.for_each_row([&](JobRow& row) { parents.push_back(row.pid), known.insert(row.pid); });
  bool found = false;
  for (std::size_t at = 0; at < parents.size(); ++at)
    for (u32 pid : children_of(parents[at])) {
      if (!known.insert(pid).second) continue;
      parents.push_back(pid);
      if (!runs_python(pid)) continue;
      // A new fork is about to join, or to become another program.
      ProcessCounters counters(pid);
      if (!counters.has_executed && seconds_since_boot() < counters.started + 0.25) continue;
      JobRow* row = std::find_if(table.guests(), table.guests() + table.capacity,
                                 [](JobRow& each) { return !each.pid; });
      if (row == table.guests() + table.capacity) return found;
      row->continue_from({});
      row->name = process_command(pid);
      row->pid = pid;
      found = true;
      raise_to(table.guest_count, u32(row - table.guests() + 1));
      sample_row(*row);
    }
  return found;
}

double JobWatch::lead() {
  double began = seconds_now();
  u64 doubt = 0, sample_ns = 0;
  stale_ |= remove_dead(table_);
  table_.for_each_row([&](JobRow& row) { doubt += estimate_row(row), sample_ns += row.sample_ns; });
  double cost = seconds_now() - began;
  if (began >= next_search_) {
    stale_ |= update_guests(table_, false);
    next_search_ = began + std::max(0.25, 1000 * (seconds_now() - began - cost));
  }
  if (u32 before = std::exchange(joined_, table_.joined);
      before != joined_) {  // it cost more to start
    stale_ = true;
    routine_.spend(-0.02 * (joined_ - before));
  }
  table_.note_peak();

  u64 used = table_.used(), limit = table_.limit, much = std::max(8 * MiB, used / 32);
  // A round waits for growth to pause, since it would be out of date at once.
  bool has_paused = doubt < std::exchange(last_doubt_, doubt) + much / 8;
  bool is_wanted = (stale_ || doubt > much) && (has_paused || doubt > used);
  bool may_be_over = used + doubt > limit || (stale_ && used > limit / 2);
  bool is_urgent = may_be_over && (used > limit ? !table_.overgrown : stale_ || doubt > much / 2);
  Budget& budget = is_urgent ? urgent_ : routine_;
  if ((is_wanted || is_urgent) && budget.has_time()) {
    stale_ = false;
    sample_job(table_);
    budget.spend(sample_ns / 1e9);
  }
  bool is_close = used > limit / 2;
  return std::max(is_close ? 0.01 : 0.04, cost * (is_close ? 100 : 400));
}

void JobWatch::observe(JobFigures& fullest, std::mutex& guard) {
  if (!table_.is_between_rounds()) return;
  JobFigures job = read_figures(table_);
  if (journal.is_first_process()) write_if_changed(job);
  std::lock_guard<std::mutex> held(guard);
  keep_fuller(fullest, std::move(job));
}

void JobWatch::keep_fuller(JobFigures& fullest, JobFigures&& job) {
  auto weight = [](const JobFigures& figures) {
    u64 total = 4 * figures.used;
    for (auto& each : figures.processes) total += each.resident() + each.allocated;
    return total;
  };
  if (weight(job) >= weight(fullest)) fullest = std::move(job);
}

void JobWatch::write_to_journal(const JobFigures& job) {
  auto field = [](const char* name, u64 value) {
    return std::string("\"") + name +
           "\":" + (value == UNLIMITED ? "null" : std::to_string(value)) + ",";
  };
  std::string rows;
  for (const ProcessFigures& each : job.processes)
    rows += (rows.empty() ? "{" : ",{") + field("pid", each.pid) +
            field("allocated", each.allocated) + field("resident", each.resident()) +
            field("pool", each.pool) + field("shared", each.shared) +
            field("mapped_files", each.mapped_files) + field("other", each.other) +
            "\"name\":" + json_string(each.name.c_str()) + "}";
  journal.add_note("job", field("time", minus(nanoseconds_now(), journal.start_ns())) +
                              field("used", job.used) + field("limit", job.limit) +
                              "\"processes\":[" + rows + "]");
}

void JobWatch::write_if_changed(const JobFigures& job) {
  u64 total = job.used;
  for (auto& each : job.processes) total += each.resident();
  double age = seconds_now() - written_at_;
  bool changed = std::max(total, written_) - std::min(total, written_) > total / 200;
  if (age < (!changed ? 1 : total > highest_ ? 0 : 0.1)) return;
  written_ = total;
  highest_ = std::max(highest_, total);
  written_at_ += age;
  write_to_journal(job);
}

}  // namespace dm
