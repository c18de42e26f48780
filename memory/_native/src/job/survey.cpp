#include "job/survey.hpp"

namespace dm {

Survey::Survey(std::shared_ptr<JobFile> file, std::function<void()> beat)
    : file_(std::move(file)), table_(file_->table()), beat_(std::move(beat)) {
  if (table_.founder && ProcessState(table_.founder).started == table_.founder_started)
    family_.add(table_.founder);
}

void Survey::look(Depth depth, bool searches) {
  if (seconds_now() > container_read_at_ + 1 || !container_) {
    container_.emplace();
    container_read_at_ = seconds_now();
  }
  if (depth == DROP) drop_caches();
  charged_ = container_->charged();
  u64 granted = 0;
  auto update = [&] {
    granted = table_.granted;  // before the figures that it has raised
    find_members();
    if (proc_mount() != table_.proc_mount || !table_.proc_mount) return false;
    if (searches && !family_.search()) return false;
    find_processes();
    pair_members();
    read_counters();
    return true;
  };
  // Without a free descriptor every process would seem to have ended.
  bool sees = *FileText<>("/proc/self/stat").text && update();
  // Shares add up only if no process has come or gone while they were read.
  for (int tries = 0; sees && depth >= SAMPLE && tries < 3 && (!tries || is_stale); ++tries) {
    sample();
    sees = update();
  }
  if (sees)
    add_up();
  else
    add_up_blindly();
  add_spill();
  figures.time = seconds_now() - began_;
  raise_to(table_.peak, figures.used);
  table_.for_each_row([&](u32, JobRow& row) { raise_to(row.high, figures.used); });
  figures.peak = table_.peak;
  table_.doubt = doubt;
  table_.base = figures.used - granted;
  table_.granted_at_look = granted;
  table_.looked_at = seconds_now();
}

bool Survey::check_soft_limit() {
  if (table_.is_past_soft_limit || figures.used <= figures.soft_limit) return false;
  look(DROP);
  return figures.used > figures.soft_limit && !table_.is_past_soft_limit.exchange(true);
}

void Survey::answer(Depth depth) {
  if (depth >= SAMPLE) table_.figures.write(figures.json(table_.figures.MOST));
  if (depth == DROP) table_.details.write(figures.describe(table_.overgrown));
}

bool Survey::has_moved() const {
  u64 much = std::max(8 * MiB, figures.used / 64), charged = container_->charged();
  return table_.granted - table_.granted_at_look > much || distance(charged, charged_) > much;
}

std::vector<u32> Survey::receivers(u32 command, int signal) const {
  auto handles = [&](const Process& each) {
    return each.account.now.handled_signals >> (signal - 1) & 1;
  };
  auto is_below_one = [&](const Process& each) {
    auto above = processes_.find(each.account.now.parent);
    for (u64 left = processes_.size(); left && above != processes_.end(); --left) {
      if (handles(above->second)) return true;
      above = processes_.find(above->second.account.now.parent);
    }
    return false;
  };
  std::vector<u32> found;
  for (auto& [pid, process] : processes_)
    if (handles(process) && !is_below_one(process)) found.push_back(pid);
  bool has_our_numbers = table_.founder == u32(getpid());
  bool is_for_command = std::count(found.begin(), found.end(), command) || found.empty();
  return is_for_command || !has_our_numbers ? std::vector{command} : found;
}

bool Survey::is_in_job(u32 pid) {
  family_.search();
  return family_.pids.count(pid);
}

void Survey::find_members() {
  table_.for_each_row([&](u32 row, JobRow&) {
    auto known = members_.find(row);
    if (known != members_.end() && known->second.serial == known->second.area->serial) return;
    if (known != members_.end()) {  // another survey has retired it
      for (auto& [pid, process] : processes_)
        if (process.row == row) {
          process.account.set_area(nullptr);
          process.row = JobTable::ROWS;
        }
      members_.erase(known);
    }
    Area area = file_->map_area(row, false);
    if (!area) return;
    if (area->pid) family_.add(area->pid);
    u64 serial = area->serial;
    members_.emplace(row, Member{serial, std::move(area)});
  });
  for (auto& [row, member] : members_)
    if (std::string text = member.area->obstacle.read(); text != member.obstacle)
      obstacles.push_back(member.obstacle = text);
}

void Survey::find_processes() {
  for (auto at = family_.pids.begin(); at != family_.pids.end();) {
    u32 pid = *at;
    bool is_ours = (table_.is_supervised && pid == table_.founder) || pid == table_.helper;
    if (is_ours) processes_.erase(pid);  // the helper is known only once it has started
    if (is_ours || processes_.count(pid)) {
      ++at;
      continue;
    }
    ProcessCounters counters(pid);
    if (counters.has_ended()) {
      at = family_.pids.erase(at);
      continue;
    }
    ++at;
    if (auto parent = processes_.find(counters.parent);
        parent != processes_.end() && !counters.has_executed)
      parent->second.account.note_fork();
    bool inherits = !counters.has_executed && family_.pids.count(counters.parent);
    processes_.emplace(pid, Process{ProcessAccount(pid, counters, inherits)}).first->second.order =
        ++seen_;
    is_stale = true;
  }
}

u32 Survey::process_of(const Member& member) const {
  if (member.area->pid) return processes_.count(member.area->pid) ? member.area->pid : 0;
  u32 found = 0;
  for (auto& [pid, process] : processes_) {
    if (process.account.now.inner_pid != member.area->inner_pid) continue;
    u64 its = pid_namespace(process_folder(pid)), wanted = member.area->pid_namespace;
    if (its && its == wanted) return pid;
    if ((!its || !wanted) && !process.account.area()) found = pid;
  }
  return found;
}

void Survey::pair_members() {
  std::vector<u32> ended;
  for (auto& [row, member] : members_) {
    if (member.area->has_left) {
      ended.push_back(row);
    } else if (!member.pid && (member.pid = process_of(member))) {
      Process& process = processes_.at(member.pid);
      // An exec leaves the old program's row behind.
      bool is_newer = !process.account.area() || process.account.area()->serial < member.serial;
      if (process.account.area()) ended.push_back(is_newer ? process.row : row);
      if (!is_newer) continue;
      process.row = row;
      is_stale = true;
      process.account.set_area(member.area.operator->());
    } else if (!member.pid && (member.area->pid || seconds_now() > member.first_seen + 2)) {
      ended.push_back(row);
    }
  }
  for (u32 row : ended) retire(row);
}

void Survey::read_counters() {
  for (auto at = processes_.begin(); at != processes_.end();) {
    Process& process = at->second;
    is_stale |= process.account.read_counters();
    if (!process.account.now.size) note_departure(process);
    if (!process.account.now.has_ended()) {
      ++at;
      continue;
    }
    retire(process.row);
    family_.pids.erase(at->first);
    at = processes_.erase(at);
  }
  for (auto& [pid, process] : processes_) {
    auto parent = processes_.find(process.account.now.parent);
    process.account.is_borrowing =
        parent != processes_.end() && process.account.seems_to_borrow(parent->second.account);
  }
}

void Survey::note_departure(Process& process) {
  if (std::exchange(process.has_departed, true)) return;
  const ProcessAccount& account = process.account;
  is_stale = true;
  orphaned_ += account.share_of_common();
  if (!account.area() || !account.area()->is_exiting)
    departures.push_back({account.figures.pid, account.figures.name, process.high});
}

void Survey::retire(u32 row) {
  auto member = members_.find(row);
  if (member == members_.end()) return;
  if (auto its = processes_.find(member->second.pid);
      its != processes_.end() && its->second.row == row) {
    its->second.account.set_area(nullptr);
    its->second.row = JobTable::ROWS;
  }
  if (std::string text = member->second.area->closing.read(); !text.empty())
    closings.push_back(text);
  RowState live = RowState::Live;
  if (member->second.area->serial == member->second.serial)
    table_.rows[row].state.compare_exchange_strong(
        live, table_.hub.is_open ? RowState::Gone : RowState::Free);
  members_.erase(member);
}

void Survey::drop_caches() {
  u32 number = ++table_.drops;
  wake_all_processes(table_.drops);
  find_members();
  double began = seconds_now();
  for (auto& [row, member] : members_)
    while (member.area->attends && is_later(number, member.area->dropped)) {
      double waited = seconds_now() - began;
      if (waited > 3) return;
      if (u32 pid = member.pid ? member.pid : member.area->pid; waited > 0.01 && pid)
        if (ProcessCounters state(pid); state.is_stopped() || state.threads <= 1) break;
      beat_();
      usleep(200);
    }
}

void Survey::sample() {
  is_stale = false;
  orphaned_ = 0;
  for (auto& [pid, process] : processes_) {
    beat_();
    if (!process.account.sample() && table_.is_named) retire(process.row);
  }
}

void Survey::add_up() {
  figures.limit = table_.level(LIMIT);
  figures.soft_limit = table_.level(SOFT_LIMIT);
  figures.used = drift = written = maybe_copied = 0;
  figures.container.clear();
  std::map<u64, const ProcessFigures*> in_order;
  u64 cached = 0, written_doubt = orphaned_;
  doubt = 0;
  for (auto& [pid, process] : processes_) {
    ProcessAccount& account = process.account;
    account.estimate();
    figures.used += account.written + account.promised;
    written += account.written;
    maybe_copied += account.maybe_copied;
    written_doubt += account.written_doubt;
    doubt += account.promised_doubt;
    drift += account.drift;
    process.high = std::max(account.written, process.high - process.high / 16);
    if (MemberArea* area = account.area())
      cached += area->counted_cache = area->attends ? area->cached.load() : 0;
    if (account.now.size && !account.is_borrowing) in_order[process.order] = &account.figures;
  }
  u64 missing = missing_shares();
  written_doubt += missing;
  drift += missing;
  table_.cached = cached;
  figures.processes.clear();
  for (auto [order, each] : in_order) figures.processes.push_back(*each);
  u64 cap = figures.limit == UNLIMITED ? figures.soft_limit : figures.limit;
  if (auto use = container_->is_all_for(cap) ? container_->use() : std::nullopt)
    add_container(*use);
  else
    doubt += written_doubt;
}

// The shares of the common pages add up to at least all that one process has of those. If they do
// not, the sample gave some to a fork that was ending, or that was never seen. With several
// parents this bound misses much, so `orphaned_` also counts the forks that were seen to end.
u64 Survey::missing_shares() const {
  u64 shares = 0, own = 0, most_common = 0;
  for (auto& [pid, process] : processes_) {
    const ProcessAccount& account = process.account;
    if (!account.now.size || account.is_borrowing) continue;
    shares += account.anonymous + account.lazily_freed();
    own += account.figures.own;
    most_common = std::max(most_common, minus(account.now.anonymous, account.figures.own));
  }
  return minus(own + most_common, shares);
}

// The container knows exactly what is written, so the processes' figures only name the parts.
void Survey::add_container(const ContainerUse& use) {
  u64 anonymous = 0, shared = 0, promised = 0, lazily_freed = 0, page_tables = 0, supervisor = 0;
  for (auto& [pid, process] : processes_) {
    const ProcessAccount& account = process.account;
    anonymous += account.anonymous;
    shared += account.written - account.anonymous;
    promised += account.promised;
    lazily_freed += std::min(account.lazily_freed(), account.now.anonymous);
    page_tables += account.is_borrowing ? 0 : account.now.page_tables;
  }
  if (table_.is_supervised)
    for (u32 pid : {table_.founder, table_.helper.load()})
      supervisor += ProcessCounters(pid).anonymous;
  u64 kept = minus(use.anonymous, lazily_freed), others = minus(kept, anonymous);
  u64 kernel = use.kernel == UNLIMITED ? page_tables : use.kernel;
  figures.used = kept + use.shared + use.locked_files + kernel + promised;
  figures.container = {{"other_processes", minus(others, supervisor)},
                       {"tmpfs", minus(use.shared, shared)},
                       {"locked_files", use.locked_files},
                       {"kernel", kernel},
                       {"supervisor", std::min(others, supervisor)}};
}

void Survey::add_spill() {
  std::string folder = table_.spill_folder.read();
  figures.spill = {};
  if (folder.empty()) return;
  u64 current = 0, shared_with_forks = 0;
  for (auto& [row, member] : members_) current += member.area->spilled;
  for (auto& [pid, process] : processes_)
    shared_with_forks = std::max(shared_with_forks, process.account.shared_with_forks());
  table_.shared_with_forks = shared_with_forks;
  DiskTraffic traffic;
  for (u32 pid : family_.pids) traffic.add_process(pid);
  figures.spill = SpillFigures(folder, table_.spill, current, traffic);
}

// With no view of the processes, only what the members' pools have committed is known.
void Survey::add_up_blindly() {
  find_members();
  figures = {0, 0, 0, table_.level(LIMIT), table_.level(SOFT_LIMIT), {}, {}, {}};
  doubt = drift = written = maybe_copied = 0;
  for (auto& [row, member] : members_) {
    const Area& area = member.area;
    if (area->has_left || area->is_exiting) continue;
    ProcessFigures each;
    for (int backing = 0; backing < BACKINGS; ++backing)
      each.used += minus(area->committed[backing], area->inherited.committed[backing]);
    each.pid = area->inner_pid;
    each.name = area->name.read();
    each.joined = true;
    each.allocated = area->allocated;
    each.pool = each.used;
    figures.used += each.used;
    figures.processes.push_back(each);
  }
}

}  // namespace dm
