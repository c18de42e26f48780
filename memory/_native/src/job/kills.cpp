#include "job/kills.hpp"

#include "os/text.hpp"

namespace dm {

constexpr double NEAR = 1.5;  // seconds between a kill and the departure
constexpr u64 MOST_KILLS = 16;

void KillLog::follow(Survey& survey) {
  double now = survey.figures.time;
  if (!survey.departures.empty() || now > counted_at_ + 0.5) read_count(survey);
  for (auto& each : std::exchange(survey.departures, {})) departures_.emplace_back(now, each);
  settle(now - NEAR, 0);
  while (!departures_.empty() && departures_.front().first < now - 3 * NEAR)
    departures_.pop_front();
  if (now > second_ + 1) {
    recent_[1] = std::exchange(recent_[0], {});
    second_ = now;
  }
  if (survey.figures.used >= recent_[0].used) recent_[0] = survey.figures;
}

void KillLog::finish(Survey& survey, u32 killed) {
  read_count(survey);
  follow(survey);
  settle(survey.figures.time, killed);
}

void KillLog::read_count(const Survey& survey) {
  u64 count = survey.container().limits.oom_kills(), before = std::exchange(counted_, count);
  counted_at_ = survey.figures.time;
  for (; count != UNLIMITED && before < count && unsettled_.size() < MOST_KILLS; ++before)
    unsettled_.push_back({counted_at_, recent_[recent_[1].used > recent_[0].used]});
}

void KillLog::settle(double until, u32 killed) {
  for (; !unsettled_.empty() && unsettled_.front().time <= until; unsettled_.pop_front()) {
    Kill& kill = unsettled_.front();
    auto weight = [&](auto& each) {
      if (std::abs(each.first - kill.time) > NEAR) return u64{0};
      // A kill elsewhere may coincide with the end of some small command of ours.
      return each.second.pid == killed ? UNLIMITED : minus(each.second.used, 16 * MiB);
    };
    auto victim = std::max_element(departures_.begin(), departures_.end(),
                                   [&](auto& a, auto& b) { return weight(a) < weight(b); });
    if (victim == departures_.end() || !weight(*victim)) continue;
    kill.victim = victim->second;
    departures_.erase(victim);
    if (kills_.size() == MOST_KILLS) kills_.pop_back();  // the first ones and the last say most
    kills_.push_back(std::move(kill));
  }
}

std::string KillLog::json() const {
  if (counted_ == UNLIMITED) return "null";
  std::string list;
  for (const Kill& kill : kills_)
    list += (list.empty() ? "{" : ",{") + json_field("time", u64(kill.time * 1e9)) +
            json_field("pid", kill.victim.pid) + "\"name\":" + json_string(kill.victim.name) +
            ",\"before\":" + kill.before.json() + "}";
  return "[" + list + "]";
}

}  // namespace dm
