// This process as a member of a job: joining, forking, leaving, and the thread that answers rounds.
#pragma once

#include "collector.hpp"
#include "job_watch.hpp"

namespace dm {

class Membership {
 public:
  std::atomic<bool> keeps_fullest{false};
  // Arrow's own count of its pool, where it is loaded.
  std::atomic<std::int64_t (*)(void*)> read_arrow{nullptr};
  std::atomic<void*> arrow_pool{nullptr};

  // Starts a job, or with a descriptor of its file joins one. Gives 0 or an errno.
  int join(int descriptor, const std::string& name) {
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
    name_ = name, fullest_ = {};
    return take_row(*table, false);
  }

  void leave() {
    JobTable* table = job_table.exchange(nullptr);
    if (!table) return;
    wake_all_processes(table->round);
    thread_.stop();
    {
      Lock lock;
      lone_row.continue_from(*own_row);
      own_row.exchange(&lone_row)->pid = 0;
    }
    file().replace_descriptor(-1);
    if (!JobInUse::count) left_.push_back(file_.exchange(nullptr));
    unmap_left();
  }

  int descriptor() const { return file_ ? file().descriptor() : -1; }

  // Gives the limit that holds now, and none outside a job.
  u64 set_limit(u64 nbytes, bool may_raise, bool is_ceiling) {
    JobInUse job;
    return job.table() ? job.table()->set_limit(nbytes, may_raise, is_ceiling) : UNLIMITED;
  }

  void rename(const std::string& name) {
    {
      JobInUse job;
      std::lock_guard<std::mutex> held(*mutex_);
      name_ = name;
      own_row.load()->name = name;
    }
    journal.rename(name);
  }

  // As of a new round, or of the fullest moment up to it.
  JobFigures sample(bool fullest) {
    JobInUse in_use;
    JobTable* table = in_use.table();
    if (!table) return {};
    sample_job(*table);
    JobFigures job = read_figures(*table);
    if (journal.is_first_process()) JobWatch::write_to_journal(job);
    std::lock_guard<std::mutex> held(*mutex_);
    JobWatch::keep_fuller(fullest_, JobFigures(job));
    fullest_.peak = job.peak, fullest_.limit = job.limit;
    return fullest ? fullest_ : job;
  }

  // These run inside the core's own fork handlers, with the lock held.
  void before_fork() {
    if (own_row != &lone_row) lone_row.continue_from(*own_row);
  }

  void detach_in_child() {
    own_row = &lone_row;
    JobInUse::count = 0;
    inherited_ = job_table.exchange(nullptr);
    thread_.forget();
    mutex_ = new std::mutex;
    new (&fullest_) JobFigures;  // the thread may have been changing it
    keeps_fullest = false;
  }

  // The parent's lock must end with the parent, so the child opens the file anew.
  void rejoin_in_child() {
    if (!inherited_) return;
    file().replace_descriptor(SharedFile::reopen(file().descriptor()));
    take_row(*inherited_, true);
  }

 private:
  static constexpr u32 LEADER = 0;  // a member locks the byte after its row's number

  SharedFile& file() const { return *file_; }

  // The tables of the jobs that it has left, unless a thread may still be reading one.
  void unmap_left() {
    if (JobInUse::count) return;
    for (SharedFile* left : std::exchange(left_, {})) delete left;
  }

  int take_row(JobTable& table, bool forked) {
    u32 at = 0;
    int descriptor = file().descriptor();
    while (at < table.capacity && (table.members[at].pid || !SharedFile::lock(descriptor, at + 1)))
      ++at;
    if (at == table.capacity) return file().replace_descriptor(-1), EUSERS;
    JobRow& row = table.members[at];
    {
      Lock lock;
      row.continue_from(lone_row);
      own_row = &row;
    }
    // Until its first sample, what a fork has inherited counts for its parent.
    ProcessCounters counters(getpid());
    set_baseline(row, counters, std::min<u64>(row.committed[HOST_PAGES], counters.private_rss));
    row.rest = -std::int64_t(row.all_committed());
    row.name = name_, row.answered = table.round.load(), samples_first_ = !forked;
    for (u32 i = 0; i < table.guest_count; ++i)
      if (u32 pid = getpid(); table.guests()[i].pid.compare_exchange_strong(pid, 0))
        row.rest += table.guests()[i].used();
    row.pid = getpid(), leads_ = false;
    raise_to(table.member_count, at + 1), ++table.joined;
    is_member_alive = is_alive, job_table = &table;
    return thread_.start(run, &table) ? 0 : (leave(), EAGAIN);
  }

  static bool is_alive(JobRow& row);
  static void* run(void* table);

  void serve(JobTable& table) {
    JobWatch watch(table);
    if (samples_first_) sample_self();
    for (double next_look = 0; job_table == &table;) {
      u32 round = answer(table);
      if (seconds_now() >= next_look) {
        double pause = try_to_lead() ? watch.lead() : 0.25;
        if (keeps_fullest) watch.observe(fullest_, *mutex_), pause = leads_ ? pause : 0.05;
        next_look = seconds_now() + pause;
      }
      sleep_while(table.round, round, std::max(next_look - seconds_now(), 0.0), true);
    }
  }

  bool try_to_lead() { return leads_ = leads_ || SharedFile::lock(file().descriptor(), LEADER); }

  u32 answer(JobTable& table) {
    JobRow& row = *own_row;
    u32 round = table.round;
    if (row.answered == round) return round;
    if (table.drop_round > row.answered) drop_caches();
    if (try_to_lead()) update_guests(table, true);
    sample_self();
    return row.answered = round;
  }

  void sample_self() {
    JobRow& row = *own_row;
    sample_row(row);
    u64 cached = 0;
    for_each_native_pool([&](Pool& pool) { cached += pool.ledger->releasable(); });
    row.cached = cached;
    if (auto read = read_arrow.load()) row.arrow = read(arrow_pool);
  }

  // Those whose cache can go back with no Python.
  template <typename Visit>
  static void for_each_native_pool(Visit&& visit) {
    {
      std::lock_guard<std::mutex> held(purger.mutex);
      if (purger.pool()) visit(*purger.pool());
    }
    std::vector<Pool*> shared;  // they are never destroyed
    {
      SharingLock lock(sharing_mutex);
      for (auto& [token, each] : attachments)
        if (each->owner) shared.push_back(each->owner->pool);
    }
    for (Pool* pool : shared) visit(*pool);
  }

  static void drop_caches() {
    collect_shared();
    for_each_native_pool([](Pool& pool) { release_cached(pool, UNLIMITED - 1); });
    trim_malloc();
  }

  std::atomic<SharedFile*> file_{nullptr};
  std::vector<SharedFile*> left_;
  JobTable* inherited_ = nullptr;
  BackgroundThread thread_;
  bool leads_ = false, samples_first_ = false;

  std::mutex* mutex_ = new std::mutex;  // guards these two
  std::string name_;
  JobFigures fullest_;
};

inline Membership& membership = *new Membership;

// A program may close descriptors that are not its own, as a daemon does. The mapping stays.
inline bool Membership::is_alive(JobRow& row) {
  JobTable* table = job_table;
  if (&row == own_row || !table) return true;
  const SharedFile& file = membership.file();
  return (file.descriptor() >= 0 && file.is_locked(&row - table->members + 1)) ||
         maps_anonymous_file(row.pid, file.inode());
}

inline void* Membership::run(void* table) {
  while_waiting = [] {
    if (JobTable* current = job_table) membership.answer(*current);
  };
  while (job_table == table) try {
      membership.serve(*static_cast<JobTable*>(table));
    } catch (const std::bad_alloc&) {
      membership.thread_.sleep(0.1);
    }
  return nullptr;
}

}  // namespace dm
