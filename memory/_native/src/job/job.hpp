// This process as a member of a job: joining, forking, leaving, and answering rounds.
#pragma once

#include "shared/collector.hpp"
#include "job/job_watch.hpp"

namespace dm {

class Membership final : Chore {
 public:
  std::atomic<bool> keeps_fullest{false};
  // Arrow's own count of its pool, where it is loaded.
  std::atomic<std::int64_t (*)(void*)> read_arrow{nullptr};
  std::atomic<void*> arrow_pool{nullptr};

  // Starts a job, or with a descriptor of its file joins one. Gives 0 or an errno.
  int join(int descriptor, const std::string& name);
  void leave();

  int descriptor() const { return file_ ? file().descriptor() : -1; }

  // Gives the limit that holds now, and none outside a job.
  u64 set_limit(u64 nbytes, bool may_raise, bool is_ceiling);
  void rename(const std::string& name);

  // As of a new round, or of the fullest moment up to it.
  JobFigures sample(bool fullest);

  // These two run with the housekeeper paused, and under AllLocks.
  void before_fork();
  void detach_in_child();

  // The parent's lock must end with the parent, so the child opens the file anew.
  void rejoin_in_child();

 private:
  static constexpr u32 LEADER = 0;  // a member locks the byte after its row's number

  SharedFile& file() const { return *file_; }

  // The tables of the jobs that it has left, unless a thread may still be reading one.
  void unmap_left();
  static void count_in(JobRow& row);
  int take_row(JobTable& table, bool forked);
  void stop_serving();

  // A program may close descriptors that are not its own, as a daemon does. The mapping stays.
  static bool is_alive(JobRow& row);
  double work() override;

  bool try_to_lead() { return leads_ = leads_ || SharedFile::lock(file().descriptor(), LEADER); }

  void answer(JobTable& table);
  void sample_self();

  // Those whose cache can go back with no Python.
  template <typename Visit>
  static void for_each_native_pool(Visit&& visit) {
    if (purger.pool()) visit(*purger.pool());
    std::vector<Pool*> shared;  // they are never destroyed
    {
      SharingLock lock(sharing_mutex);
      for (auto& [token, each] : attachments)
        if (each->owner) shared.push_back(each->owner->pool);
    }
    for (Pool* pool : shared) visit(*pool);
  }

  static void drop_caches();

  std::atomic<SharedFile*> file_{nullptr};
  std::vector<SharedFile*> left_;
  JobTable* inherited_ = nullptr;
  std::optional<JobWatch> watch_;
  double next_look_ = 0;
  bool leads_ = false, samples_first_ = false;

  std::mutex* mutex_ = new std::mutex;  // guards these two
  std::string name_;
  JobFigures fullest_;
};

extern Membership& membership;

}  // namespace dm
