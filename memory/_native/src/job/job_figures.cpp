#include "job/job_figures.hpp"

namespace dm {

void set_baseline(JobRow& row, const ProcessCounters& now, u64 pool_rss) {
  row.pool_rss = pool_rss;
  row.other_rss = minus(now.private_rss, pool_rss);
  row.unpaged = row.committed[OTHER_PRIVATE].load();
  row.file_rss = now.file_rss;
  row.faults = now.faults;
  row.pool_change = row.other_change = 0;
}

void sample_row(JobRow& row) {
  timespec begin, end;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &begin);
  bool is_own = &row == own_row;
  u64 plain = row.committed[OTHER_PRIVATE], shared = row.committed[SHARED_PAGES];
  ProcessCounters counters(row.pid);
  Mappings found(row.pid, [=](u64 address) { return is_own && HostPages::holds(address); });
  counters.private_rss = found.private_rss;
  // Committed memory outside the pool's own mappings is taken to be resident, as far as it can be.
  plain = std::max<u64>(plain, row.committed[OTHER_PRIVATE]);
  shared = std::max<u64>(shared, row.committed[SHARED_PAGES]);
  u64 outside =
      std::min(plain + shared, minus(found.private_rss, found.pool_rss) + found.shared_rss);
  plain = std::min(plain, found.other);
  ++row.version;
  row.pool = found.pool + plain;
  row.other = found.other - plain;
  row.shared = found.shared;
  row.mapped_files = found.mapped_files;
  set_baseline(row, counters, found.pool_rss);
  row.rest = std::int64_t(found.unreclaimable - found.pool_rss - outside);
  ++row.version;

  std::multimap<u64, std::string, std::greater<>> largest;
  for (auto& [path, resident] : found.files) largest.emplace(resident, path);
  auto next = largest.begin();
  for (auto& file : row.files) {
    file.resident = next == largest.end() ? 0 : next->first;
    if (next != largest.end()) file.path = next++->second;
  }
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
  row.sample_ns = (end.tv_sec - begin.tv_sec) * 1'000'000'000 + end.tv_nsec - begin.tv_nsec;
}

u64 estimate_row(JobRow& row) {
  u32 version = row.version;
  ProcessCounters now(row.pid);
  if (version % 2 || now.has_ended()) return 0;
  auto distance = [](u64 a, u64 b) { return std::max(a, b) - std::min(a, b); };
  u64 paged = row.committed[HOST_PAGES], pool_rss = row.pool_rss, other_rss = row.other_rss;
  std::int64_t unpaged = row.committed[OTHER_PRIVATE] - row.unpaged;
  std::int64_t most = now.private_rss - std::min(pool_rss, paged) - other_rss;
  std::int64_t least = now.private_rss - paged - other_rss;
  std::int64_t change =
      std::clamp<std::int64_t>(row.other_change, least - std::max<std::int64_t>(unpaged, 0),
                               most - std::min<std::int64_t>(unpaged, 0));
  if (row.version != version) return 0;
  row.other_change = change;
  row.pool_change = now.private_rss - other_rss - pool_rss - change;
  u64 faulted = minus(now.faults, row.faults) * SYSTEM_PAGE;
  return distance(now.file_rss, row.file_rss) +
         minus(faulted, minus(now.private_rss, other_rss + pool_rss));
}

JobFigures read_figures(JobTable& table) {
  JobFigures job{table.used(), table.peak, table.limit, 0, {}};
  job.peak = std::max(job.peak, job.used);
  table.for_each_row([&](JobRow& row) {
    auto changed = [](u64 base, std::int64_t change) {
      return u64(std::max<std::int64_t>(base + change, 0));
    };
    ProcessFigures each{row.pid,
                        row.name.read(),
                        row.allocated,
                        changed(row.pool, row.pool_change),
                        row.shared,
                        row.mapped_files,
                        changed(row.other, row.other_change),
                        row.arrow,
                        {}};
    for (auto& file : row.files)
      if (u64 resident = file.resident) each.files.emplace_back(file.path.read(), resident);
    job.cached += row.cached;
    job.processes.push_back(std::move(each));
  });
  return job;
}

}  // namespace dm
