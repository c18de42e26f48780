// Works out a job's figures from outside its processes, and publishes them in the table.
//
// The watch has one for as long as the job runs. A member that gets no answer from the watch makes
// one of its own, so the limit holds even then.
#pragma once

#include "job/account.hpp"
#include "job/container.hpp"
#include "job/family.hpp"

namespace dm {

class Survey {
 public:
  struct Departure {
    u32 pid;
    std::string name;
    u64 used;  // the most that it has had lately
  };

  // `beat` is called now and then during long work.
  explicit Survey(std::shared_ptr<JobFile> file, std::function<void()> beat = [] {});

  // With `searches` it also looks for new processes.
  void look(Depth depth, bool searches = true);

  // After a look: samples, and drops the caches, as far as it takes to be sure whether the job has
  // passed its soft limit. True if it has, for the first time.
  bool check_soft_limit();

  // For a member that has asked for this depth.
  void answer(Depth depth);

  // Whether the job has plainly grown or shrunk since the last look, which this is cheaper than.
  bool has_moved() const;

  // The command, if it handles the signal. If not, as a launcher or a shell does not, the highest
  // processes that do. With none of those, the command all the same.
  std::vector<u32> receivers(u32 command, int signal) const;

  bool is_in_job(u32 pid);
  const Container& container() const { return *container_; }

  JobFigures figures;
  u64 doubt = 0, drift = 0;
  u64 written = 0, maybe_copied = 0;  // summed over the processes
  bool is_stale = true;               // processes have come or gone since the last sample

  // Its user empties these.
  std::vector<Departure> departures;  // but for members that have ended by themselves
  std::vector<std::string> obstacles, closings;

 private:
  struct Member {
    u64 serial;
    Area area;
    double first_seen = seconds_now();
    u32 pid = 0;  // once its process has been found
    std::string obstacle = "";
  };

  struct Process {
    ProcessAccount account;
    u32 row = JobTable::ROWS;
    u64 order = 0, high = 0;
    bool has_departed = false;
  };

  void find_members();
  void find_processes();
  void pair_members();
  u32 process_of(const Member& member) const;
  void read_counters();
  void note_departure(Process& process);
  void retire(u32 row);
  void drop_caches();
  void sample();
  void add_up();
  u64 missing_shares() const;
  void add_container(const ContainerUse& use);
  void add_up_blindly();
  void add_spill();

  const std::shared_ptr<JobFile> file_;
  JobTable& table_;
  const std::function<void()> beat_;
  const double began_ = seconds_now();
  std::optional<Container> container_;
  double container_read_at_ = 0;
  u64 charged_ = 0;
  Family family_;
  std::map<u32, Member> members_;     // by row
  std::map<u32, Process> processes_;  // by pid
  u64 seen_ = 0, orphaned_ = 0;  // processes ever; the shares of those gone since the last sample
};

}  // namespace dm
