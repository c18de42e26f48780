// Which processes of a job the OOM killer has ended. The kernel only counts its kills, so each is
// put down to the largest process that has vanished at about that time.
#pragma once

#include <deque>

#include "job/survey.hpp"

namespace dm {

class KillLog {
 public:
  // After each look. It takes the survey's departures.
  void follow(Survey& survey);

  // At the job's end. `killed` is a process that is known to have died of SIGKILL, or 0.
  void finish(Survey& survey, u32 killed);

  // A list, or null if the kernel does not count. Each has the job's figures from just before.
  std::string json() const;
  u64 count() const { return kills_.size(); }

 private:
  struct Kill {
    double time;
    JobFigures before;
    Survey::Departure victim{0, "", 0};
  };

  void read_count(const Survey& survey);
  void settle(double until, u32 killed);

  u64 counted_ = UNLIMITED;
  double counted_at_ = -1;
  JobFigures recent_[2];  // the fullest in this second, and in the one before
  double second_ = 0;
  std::deque<std::pair<double, Survey::Departure>> departures_;
  std::deque<Kill> unsettled_;
  std::vector<Kill> kills_;
};

}  // namespace dm
