// The thread that founds a job and watches it: in `run`, or in the program that asked for a job.
// It answers the members' requests, looks unasked in between, and keeps the job's history.
#pragma once

#include "job/door.hpp"
#include "job/kills.hpp"
#include "os/thread.hpp"

namespace dm {

class Watch {
 public:
  struct Settings {
    bool is_supervised = false, with_channels = false;
    u64 limit = UNLIMITED, soft_limit = UNLIMITED;
    std::string for_members, spill_folder;
  };

  // Gives 0 or an errno. `file` and `address` are valid from then on.
  int start(const Settings& settings);

  // After a last look. `killed` is a process that has died of SIGKILL, or 0.
  void stop(u32 killed = 0);

  // The command, or those that it has started, get `signal`, unless that is 0, when the job passes
  // its soft limit.
  void set_command(u32 pid, int signal);

  // It changes when `history` would say something new.
  u32 version() const { return version_; }
  void wait_for_change(u32 version, double seconds) { sleep_while(version_, version, seconds); }

  // As JSON: the job at its `peak` and when `last` seen, the `kills`, and who was `unjoined`.
  std::string history();
  std::vector<std::string> take_obstacles();
  std::vector<std::string> closings();

  std::shared_ptr<JobFile> file;
  JobAddress address;

 private:
  static void* run(void* self);
  void found_and_serve();
  double serve(Survey& survey, u32 asked);
  void sample_if_due(Survey& survey);
  void sample_if_copying(Survey& survey);
  void warn_if_overgrown(Survey& survey);
  void tell_change();
  void remember(Survey& survey);
  void keep_if_fuller(const JobFigures& now);

  Settings settings_;
  BackgroundThread thread_;
  std::atomic<u32> has_started_{0}, command_{0}, killed_{0};
  std::atomic<int> soft_signal_{0};
  std::atomic<bool> is_stopping_{false};
  std::atomic<u32> version_{0};
  int error_ = 0;
  bool has_standard_error_ = false;

  // These are the thread's own.
  Budget routine_{0.004, 0.3}, urgent_{0.05, 0.5}, copying_{0.001, 0.15};
  double next_search_ = 0, look_cost_ = 0, sampled_at_ = 0, patience_ = 0;
  u64 sampled_used_ = 0, most_written_ = 0;
  u64 faults_per_copy_ = 1;  // it rises where the forks' faults prove to have other causes
  u64 last_drift_ = 0, joined_ = 0, fullest_used_ = 0, best_detail_ = 0, told_used_ = 0;

  std::mutex mutex_;  // guards the rest
  JobFigures fullest_, last_;
  u64 running_ = 0;
  KillLog kills_;
  std::map<u32, std::pair<std::string, u64>> unjoined_;  // their names and sizes, by pid
  std::vector<std::string> obstacles_, closings_;
};

}  // namespace dm
