#include "job/job.hpp"

#include "os/fork.hpp"

namespace dm {

int Membership::join(int descriptor, const std::string& name) {
  int own = descriptor < 0 ? SharedFile::create() : SharedFile::reopen(descriptor);
  if (own < 0) return errno;
  auto file = std::make_unique<SharedFile>(own);
  constexpr u64 size = round_up(sizeof(JobTable), GRANULE);
  rlimit most;
  getrlimit(RLIMIT_FSIZE, &most);
  u64 length = round_down(std::min<u64>(size, most.rlim_cur), SYSTEM_PAGE);
  if (descriptor < 0 && length < 4 * sizeof(JobRow)) return EFBIG;
  if (descriptor < 0 && !file->extend(length).size()) return errno;
  auto* table = static_cast<JobTable*>(pointer(file->map({0, size})));
  if (!table) return errno;
  if (descriptor < 0) {
    table->limit = table->ceiling = UNLIMITED;
    table->capacity = std::min<u64>(JobTable::ROWS, (length / sizeof(JobRow) - 1) / 2);
  }
  if (SharedFile* left = file_.exchange(file.release())) left_.push_back(left);
  unmap_left();
  name_ = name;
  fullest_ = {};
  open_job_gate();
  return take_row(*table, false);
}

void Membership::leave() {
  JobTable* table = job_table.exchange(nullptr);
  if (!table) return;
  {
    Pause pause;
    stop_serving();
  }
  wake_all_processes(table->round);
  JobRow& row = *own_row;
  count_in(lone_row);
  row.pid = 0;
  file().replace_descriptor(-1);
  if (!job_users) left_.push_back(file_.exchange(nullptr));
  unmap_left();
}

u64 Membership::set_limit(u64 nbytes, bool may_raise, bool is_ceiling) {
  JobInUse job;
  return job.table() ? job.table()->set_limit(nbytes, may_raise, is_ceiling) : UNLIMITED;
}

void Membership::rename(const std::string& name) {
  {
    JobInUse job;
    std::lock_guard<std::mutex> held(*mutex_);
    name_ = name;
    own_row.load()->name = name;
  }
  journal.rename(name);
}

JobFigures Membership::sample(bool fullest) {
  JobInUse in_use;
  JobTable* table = in_use.table();
  if (!table) return {};
  sample_job(*table);
  JobFigures job = read_figures(*table);
  if (journal.is_first_process()) JobWatch::write_to_journal(job);
  std::lock_guard<std::mutex> held(*mutex_);
  JobWatch::keep_fuller(fullest_, JobFigures(job));
  fullest_.peak = job.peak;
  fullest_.limit = job.limit;
  return fullest ? fullest_ : job;
}

void Membership::before_fork() {
  if (own_row != &lone_row) lone_row.continue_from(*own_row);
}

void Membership::detach_in_child() {
  if (own_row != &lone_row) process.host_figures = own_row = &lone_row;
  job_users = 0;
  inherited_ = job_table.exchange(nullptr);
  stop_serving();
  mutex_ = new std::mutex;
  new (&fullest_) JobFigures;  // another thread may have been changing it
  keeps_fullest = false;
}

void Membership::rejoin_in_child() {
  if (!inherited_) return;
  file().replace_descriptor(SharedFile::reopen(file().descriptor()));
  take_row(*inherited_, true);
}

void Membership::unmap_left() {
  if (job_users) return;
  for (SharedFile* left : std::exchange(left_, {})) delete left;
}

void Membership::count_in(JobRow& row) {
  AllLocks all;
  row.continue_from(*process.host_figures);
  process.host_figures = own_row = &row;
}

int Membership::take_row(JobTable& table, bool forked) {
  u32 at = 0;
  int descriptor = file().descriptor();
  while (at < table.capacity && (table.members[at].pid || !SharedFile::lock(descriptor, at + 1)))
    ++at;
  if (at == table.capacity) {
    file().replace_descriptor(-1);
    return EUSERS;
  }
  JobRow& row = table.members[at];
  count_in(row);
  // Until its first sample, what a fork has inherited counts for its parent.
  ProcessCounters counters(getpid());
  set_baseline(row, counters, std::min<u64>(row.committed[HOST_PAGES], counters.private_rss));
  row.rest = -std::int64_t(row.all_committed());
  row.name = name_;
  row.answered = table.round.load();
  samples_first_ = !forked;
  for (u32 i = 0; i < table.guest_count; ++i)
    if (u32 pid = getpid(); table.guests()[i].pid.compare_exchange_strong(pid, 0))
      row.rest += table.guests()[i].used();
  row.pid = getpid();
  leads_ = false;
  raise_to(table.member_count, at + 1);
  ++table.joined;
  is_member_alive = is_alive;
  job_table = &table;
  {
    Pause pause;
    watch_.emplace(table);
    next_look_ = 0;
    follow(&table.round);
  }
  if (wake()) return 0;
  leave();
  return EAGAIN;
}

void Membership::stop_serving() {
  follow(nullptr);
  cancel();
  watch_.reset();
}

bool Membership::is_alive(JobRow& row) {
  JobTable* table = job_table;
  if (&row == own_row || !table) return true;
  const SharedFile& file = membership.file();
  return (file.descriptor() >= 0 && file.is_locked(&row - table->members + 1)) ||
         maps_anonymous_file(row.pid, file.inode());
}

double Membership::work() try {
  JobTable* table = job_table;
  if (!table || !watch_) return NEVER;
  while_waiting = [] {
    if (JobTable* current = job_table) membership.answer(*current);
    return !should_hurry();
  };
  if (std::exchange(samples_first_, false)) sample_self();
  answer(*table);
  if (seconds_now() >= next_look_) {
    double pause = try_to_lead() ? watch_->lead() : 0.25;
    if (keeps_fullest) watch_->observe(fullest_, *mutex_);
    next_look_ = seconds_now() + (keeps_fullest && !leads_ ? 0.05 : pause);
  }
  return std::max(next_look_ - seconds_now(), 0.0);
} catch (const std::bad_alloc&) {
  return 0.1;
}

void Membership::answer(JobTable& table) {
  JobRow& row = *own_row;
  u32 round = table.round;
  if (row.answered == round) return;
  if (table.drop_round > row.answered) drop_caches();
  if (try_to_lead()) update_guests(table, true);
  sample_self();
  row.answered = round;
}

void Membership::sample_self() {
  JobRow& row = *own_row;
  sample_row(row);
  u64 cached = 0;
  for_each_native_pool([&](Pool& pool) { cached += pool.ledger->releasable(); });
  row.cached = cached;
  if (auto read = read_arrow.load()) row.arrow = read(arrow_pool);
}

void Membership::drop_caches() {
  collect_shared();
  for_each_native_pool(
      [](Pool& pool) { release_cached(pool, UNLIMITED, false, KeepAddresses::Yes); });
  trim_malloc();
}

Membership& membership = *new Membership;

static ForkHandlers row_handlers(
    ForkStage::JobRow, [] { membership.before_fork(); },
    [](bool in_child) {
      if (in_child) membership.detach_in_child();
    });
static ForkHandlers rejoin_handlers(ForkStage::Rejoin, nullptr, [](bool in_child) {
  if (in_child) membership.rejoin_in_child();
});

}  // namespace dm
