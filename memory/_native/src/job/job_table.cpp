#include "job/job_table.hpp"

namespace dm {

void JobRow::continue_from(const HostFigures& before) {
  allocated = before.allocated.load();
  claimed = 0;
  for (int i = 0; i < BACKINGS; ++i) committed[i] = before.committed[i].load();
  for (Shared* each : {&pool, &shared, &mapped_files, &other, &cached, &sample_ns}) *each = 0;
  for (auto& file : files) file.resident = 0;
  version = 0;
  arrow = UNLIMITED;
  rest = pool_change = other_change = 0;
}

u64 JobTable::set_limit(u64 nbytes, bool may_raise, bool is_ceiling) {
  if (is_ceiling) ceiling = std::min<u64>(ceiling, nbytes);
  nbytes = std::min<u64>(nbytes, ceiling);
  for (u64 seen = limit;
       (may_raise || nbytes < seen) && !limit.compare_exchange_weak(seen, nbytes);)
    continue;
  return limit;
}

u64 JobTable::used(bool with_claims) {
  std::int64_t total = 0;
  for_each_row([&](JobRow& row) { total += row.used() + (with_claims ? row.claimed.load() : 0); });
  return std::max<std::int64_t>(total, 0);
}

bool JobTable::is_between_rounds() {
  if (seconds_now() > round_began + 2) return true;
  return std::all_of(members, members + member_count,
                     [&](JobRow& row) { return !row.pid || row.answered == round; });
}

void JobTable::note_peak() {
  if (u64 now = used(); now > peak && is_between_rounds()) raise_to(peak, now);
}

std::atomic<JobTable*> job_table{nullptr};

std::atomic<u32> job_users{0};

JobRow lone_row{};

std::atomic<JobRow*> own_row{&lone_row};

}  // namespace dm
