#include "job/watch.hpp"

#include "os/text.hpp"

namespace dm {

constexpr double TICK = 0.04;  // seconds between two looks, where those are cheap

static double thread_seconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

int Watch::start(const Settings& settings) {
  settings_ = settings;
  has_standard_error_ = fcntl(STDERR_FILENO, F_GETFD) >= 0;
  if (!thread_.start(run, this)) return errno;
  while (!has_started_) sleep_while(has_started_, 0, 1);
  if (error_) thread_.stop();
  return error_;
}

void Watch::stop(u32 killed) {
  if (!file || is_stopping_) return;
  killed_ = killed;
  is_stopping_ = true;
  ++file->table().asked;
  wake_all_processes(file->table().asked);
  thread_.stop();
  tell_change();
}

void Watch::set_command(u32 pid, int signal) {
  soft_signal_ = signal;
  command_ = pid;
  ++file->table().asked;
  wake_all_processes(file->table().asked);
}

void* Watch::run(void* self) {
  Watch& watch = *static_cast<Watch*>(self);
  // It keeps standard error as it is now, so a warning cannot land in a later file of that number.
  if (separate_descriptors(STDERR_FILENO + 1)) {
    int nothing = open("/dev/null", O_RDONLY);
    for (int each = 0; each < STDERR_FILENO + !watch.has_standard_error_; ++each)
      dup2(nothing, each);
  }
  try {
    watch.found_and_serve();
  } catch (const std::bad_alloc&) {  // the members go on without it
    if (!watch.has_started_) watch.error_ = ENOMEM;
  }
  if (watch.file) watch.file->table().alive_at = -JobTable::PATIENCE;
  watch.has_started_ = 1;
  wake_one(watch.has_started_);
  return nullptr;
}

void Watch::found_and_serve() {
  int descriptor;
  if (!(file = JobFile::create(settings_.with_channels, descriptor))) {
    error_ = errno;
    if (descriptor >= 0) close(descriptor);
    return;
  }
  JobTable& table = file->table();
  table.is_supervised = settings_.is_supervised;
  table.ceilings[LIMIT] = settings_.limit;
  table.ceilings[SOFT_LIMIT] = settings_.soft_limit;
  table.settings.write(settings_.for_members);
  table.spill_folder.write(settings_.spill_folder);
  table.hub.start_ns = nanoseconds_now();
  table.hub.is_open = settings_.with_channels;
  auto beat = [&] { table.alive_at = seconds_now(); };
  beat();
  Door door(table, descriptor);
  Survey survey(file, beat);
  survey.look(LOOK, false);
  remember(survey);
  address = door.address;
  has_started_ = 1;
  wake_one(has_started_);

  for (double due = 0;;) {
    u32 asked = table.asked;
    if (is_stopping_) break;
    beat();
    if (asked != table.answered || seconds_now() >= due) {
      due = seconds_now() + serve(survey, asked);
    } else if (due > seconds_now() + TICK / 2 && urgent_.has_time() && survey.has_moved()) {
      next_search_ = 0;
      due = seconds_now() + serve(survey, asked);
      urgent_.spend(look_cost_);
    }
    door.answer([&](u32 pid) { return survey.is_in_job(pid); });
    sleep_while(table.asked, asked, std::clamp(due - seconds_now(), 0.0, TICK), true);
  }
  survey.look(LOOK);
  remember(survey);
  std::lock_guard<std::mutex> held(mutex_);
  kills_.finish(survey, killed_);
}

// Gives the seconds until the next look.
double Watch::serve(Survey& survey, u32 asked) {
  JobTable& table = file->table();
  bool was_asked = asked != table.answered;
  Depth wanted = LOOK;
  for (Depth each : {LOOK, SAMPLE, DROP}) {
    if (was_asked && is_later(table.wanted[each], table.answered)) wanted = each;
    move_on(table.wanted[each], table.answered);
  }

  double began = thread_seconds();
  bool searches = was_asked || seconds_now() >= next_search_;
  survey.look(wanted, searches);
  if (double cost = thread_seconds() - began; wanted == LOOK) {
    look_cost_ += (cost - look_cost_) / 8;
    if (searches) next_search_ = seconds_now() + std::min(400 * cost, 0.5);
    if (!was_asked) {
      sample_if_copying(survey);
      sample_if_due(survey);
    }
  }
  warn_if_overgrown(survey);
  if (survey.check_soft_limit()) tell_change();
  if (table.is_past_soft_limit && command_)
    if (int signal = soft_signal_.exchange(0))
      for (u32 pid : survey.receivers(command_, signal)) kill(pid, signal);
  if (was_asked) survey.answer(wanted);
  remember(survey);
  table.answered = asked;
  if (was_asked) wake_all_processes(table.answered);

  const JobFigures& now = survey.figures;
  bool is_close = now.used > std::min({now.limit, now.soft_limit, survey.container().size}) / 4 * 3;
  return is_close ? std::max(TICK / 2, 100 * look_cost_) : std::max(TICK, 300 * look_cost_);
}

void Watch::sample_if_due(Survey& survey) {
  JobTable& table = file->table();
  const JobFigures& now = survey.figures;
  // A sample costs less than it did to start a process.
  routine_.spend(-0.02 * (table.joined - std::exchange(joined_, table.joined)));
  u64 much = std::max(8 * MiB, now.used / 32);
  // It waits for growth to pause, since it would be out of date at once.
  bool has_paused = survey.drift < std::exchange(last_drift_, survey.drift) + much / 8;
  bool is_wanted =
      (survey.is_stale || survey.drift > much) && (has_paused || survey.drift > now.used / 2);
  // Where the last one only confirmed the counters, and the job is no larger, the next can wait.
  bool is_settled = !survey.is_stale && now.used < sampled_used_ + much;
  is_wanted &= !is_settled || seconds_now() > sampled_at_ + patience_;
  u64 next = std::min(table.overgrown ? UNLIMITED : now.limit,
                      table.is_past_soft_limit ? UNLIMITED : now.soft_limit);
  bool is_urgent = now.used + survey.doubt > next && survey.doubt > much / 2;
  Budget& budget = is_urgent ? urgent_ : routine_;
  if (!(is_wanted || is_urgent) || !budget.has_time()) return;
  double began = thread_seconds();
  u64 estimate = now.used;
  survey.look(SAMPLE);
  budget.spend(thread_seconds() - began);
  bool was_right = is_settled && now.used < estimate + much && estimate < now.used + much;
  patience_ = was_right ? std::min(4 * patience_ + 0.5, 30.0) : 0;
  sampled_used_ = was_right ? std::max(sampled_used_, now.used) : now.used;
  sampled_at_ = seconds_now();
}

// The pages that forks copy show in no counter, and are gone when the forks end. So where their
// faults could mean a new high, a sample cannot wait for a pause or for the routine's budget.
void Watch::sample_if_copying(Survey& survey) {
  most_written_ = std::max(most_written_, survey.written);
  u64 much = std::max(16 * MiB, most_written_ / 16);
  if (survey.is_stale) faults_per_copy_ = 1;
  u64 may_have = survey.written + survey.maybe_copied / faults_per_copy_;
  if (may_have < most_written_ + much || !copying_.has_time()) return;
  double began = thread_seconds();
  survey.look(SAMPLE);
  // Few samples in a job's life can find a new high, so those may take 50 times the share.
  bool has_found_one = survey.written > most_written_ + much / 4;
  copying_.spend((thread_seconds() - began) / (has_found_one ? 50 : 1));
  faults_per_copy_ = has_found_one ? 1 : 4 * faults_per_copy_;
}

void Watch::warn_if_overgrown(Survey& survey) {
  JobTable& table = file->table();
  const JobFigures& now = survey.figures;
  if (table.overgrown || now.used <= now.limit) return;
  survey.look(DROP);
  if (now.used <= now.limit) return;
  table.overgrown = true;
  if (has_standard_error_)
    dprintf(STDERR_FILENO, "memory: warning: the job has grown to %s, past its limit of %s.%s\n",
            format_size(now.used).c_str(), format_size(now.limit).c_str(),
            now.describe_unrefusable().c_str());
}

void Watch::remember(Survey& survey) {
  constexpr u64 NOTABLE = 16 * MiB, MOST_NAMES = 16;
  const JobFigures& now = survey.figures;
  std::lock_guard<std::mutex> held(mutex_);
  u64 kills = kills_.count();
  kills_.follow(survey);
  keep_if_fuller(now);
  bool has_moved =
      distance(now.used, told_used_) > now.used / 200 || now.spill.total != last_.spill.total;
  if (has_moved || kills != kills_.count() || now.processes.size() != last_.processes.size() ||
      !survey.obstacles.empty()) {
    told_used_ = now.used;
    tell_change();
  }
  running_ = now.processes.size();
  if (!now.processes.empty() || last_.processes.empty()) last_ = now;
  last_.spill = now.spill;
  for (const ProcessFigures& each : now.processes)
    if (each.joined)
      unjoined_.erase(each.pid);
    else if (each.used >= NOTABLE && each.used > unjoined_[each.pid].second)
      unjoined_[each.pid] = {each.name, each.used};
  while (unjoined_.size() > MOST_NAMES)
    unjoined_.erase(std::min_element(unjoined_.begin(), unjoined_.end(), [](auto& a, auto& b) {
      return a.second.second < b.second.second;
    }));
  for (auto [from, to] :
       {std::pair(&survey.obstacles, &obstacles_), std::pair(&survey.closings, &closings_)})
    for (std::string& text : std::exchange(*from, {}))
      if (to->size() < MOST_NAMES) to->push_back(std::move(text));
}

// `used` counts pages before they are written and while they are cached. So of the moments near the
// peak, the one with the most that is resident and allocated says the most.
void Watch::keep_if_fuller(const JobFigures& now) {
  u64 slack = std::max(2 * MiB, now.peak / 100), detail = 0;
  for (const ProcessFigures& each : now.processes)
    detail += each.resident() + each.allocated + (each.arrow == UNLIMITED ? 0 : each.arrow);
  bool is_higher = now.used > fullest_used_ + slack || fullest_.processes.empty();
  bool is_as_good = now.used + slack >= now.peak && detail + slack >= best_detail_ && detail;
  if (is_higher || is_as_good) {
    if (is_higher || detail > best_detail_ + slack) tell_change();
    best_detail_ = is_higher ? detail : std::max(detail, best_detail_);
    fullest_used_ = now.used;
    fullest_ = now;
  }
  fullest_.used = fullest_.peak = now.peak;
}

void Watch::tell_change() {
  ++version_;
  wake_one(version_);
}

std::string Watch::history() {
  std::lock_guard<std::mutex> held(mutex_);
  std::string names;
  for (auto& [pid, each] : unjoined_)
    if (each.second)
      names += (names.empty() ? "{" : ",{") + json_field("pid", pid) +
               json_field("used", each.second) + "\"name\":" + json_string(each.first) + "}";
  return "{\"peak\":" + fullest_.json() + ",\"last\":" + last_.json() +
         ",\"details\":" + last_.details_json() + ",\"kills\":" + kills_.json() +
         ",\"unjoined\":[" + names + "]," + json_field("left_running", running_) +
         "\"past_soft_limit\":" + (file->table().is_past_soft_limit ? "true}" : "false}");
}

std::vector<std::string> Watch::take_obstacles() {
  std::lock_guard<std::mutex> held(mutex_);
  return std::exchange(obstacles_, {});
}

std::vector<std::string> Watch::closings() {
  std::lock_guard<std::mutex> held(mutex_);
  return closings_;
}

}  // namespace dm
