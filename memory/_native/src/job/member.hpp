// This process as a member of its jobs: joining, forking, leaving, and asking the watch.
// A `run` inside another makes a job inside another, and a process is a member of both.
#pragma once

#include "job/watch.hpp"
#include "os/housekeeper.hpp"

namespace dm {

// Its part in one job.
struct JobLink {
  JobTable& table() const { return file->table(); }
  JobRow& row() const { return table().rows[number]; }

  // Returns once the table has new figures. It needs no interpreter lock.
  void ask(Depth depth) const;

  // The most that the job has used since the last call.
  u64 take_high() const { return row().high.exchange(0); }

  std::shared_ptr<JobFile> file;
  u32 number = 0;
  Area area;
};

using JobLinks = std::vector<std::shared_ptr<JobLink>>;  // the innermost job's comes last

// The present links. They stay mapped while this lives, also if the process leaves its jobs.
class LinksInUse {
 public:
  LinksInUse();
  ~LinksInUse();
  LinksInUse(const LinksInUse&) = delete;

  const JobLinks& operator*() const { return *links_; }
  const JobLinks* operator->() const { return links_; }

 private:
  const JobLinks* links_;
};

// Its callers have a lock of their own around `found`, `join` and `leave`.
class Membership final : Chore {
 public:
  // These two give 0 or an errno.
  int found(const std::string& name, JobAddress& address);
  int join(const JobAddress& address, const std::string& name);
  void leave();

  // Gives the level that holds now. The first process can lift those that others have set.
  u64 set_level(Level which, u64 nbytes, bool is_first);
  void rename(const std::string& name);
  void tell_obstacle(const std::string& text);
  // As the process ends by itself. The watch gets a last look at it, and its recording ends.
  void say_goodbye(const std::string& closing);

  void follow_arrow(void* pool, std::int64_t (*read)(void*), void (*release)(void*));
  // Starts the thread if Arrow needs one. A fork has none until it takes memory.
  void attend();
  void publish_ranges();

  // What the processes of a job would give back if they were asked to.
  u64 cached_in(const JobLink& link);
  void drop_caches();

  // These two run with the housekeeper paused, and under AllLocks.
  void before_fork();
  void after_fork(bool in_child);

  void rejoin_in_child();

 private:
  int take_row(std::shared_ptr<JobFile> file, bool is_fork);
  void replace_links(JobLinks links);
  void publish_ranges(MemberArea& area);
  void drop_caches_while_paused();
  double work() override;

  std::mutex
      mutex_;  // guards the name, and the writing of ranges. No other lock is taken under it.
  std::string name_;
  Watch* watch_ = nullptr;  // if this process has founded its job
  const JobLinks* inherited_ = nullptr;

  std::atomic<void*> arrow_pool_{nullptr};
  std::int64_t (*read_arrow_)(void*) = nullptr;
  void (*release_arrow_)(void*) = nullptr;
  std::atomic<bool> arrow_is_followed_{false};
};

extern Membership& membership;

// From now on the host pools ask the jobs, if there are any, before they commit pages.
void open_job_gate();

}  // namespace dm
