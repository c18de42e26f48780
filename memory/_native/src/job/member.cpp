#include "job/member.hpp"

#include "os/fork.hpp"
#include "record/channel_writer.hpp"
#include "shared/collector.hpp"

namespace dm {

static const JobLinks& no_links = *new JobLinks;
static std::atomic<const JobLinks*> present{&no_links};
static std::atomic<u32> users{0};
static std::vector<const JobLinks*>& replaced = *new std::vector<const JobLinks*>;

LinksInUse::LinksInUse() {
  ++users;
  links_ = present;
}

LinksInUse::~LinksInUse() { --users; }

void JobLink::ask(Depth depth) const {
  JobTable& shared = table();
  u32 number = shared.asked;
  do move_on(shared.wanted[depth], number + 1);
  while (!shared.asked.compare_exchange_weak(number, number + 1));
  wake_all_processes(shared.asked);
  while (shared.is_watched()) {
    u32 answered = shared.answered;
    if (is_later(answered, number)) return;
    sleep_while(shared.answered, answered, 0.05, true);
  }
  Survey own(file);
  own.look(std::max(depth, SAMPLE));
  own.check_soft_limit();
  own.answer(depth);
}

int Membership::found(const std::string& name, JobAddress& address) {
  auto watch = std::make_unique<Watch>();
  if (int error = watch->start({})) return error;
  rename(name);
  if (int error = take_row(watch->file, false)) {
    watch->stop();
    return error;
  }
  address = watch->address;
  watch_ = watch.release();
  return 0;
}

int Membership::join(const JobAddress& address, const std::string& name) {
  std::shared_ptr<JobFile> file = reach_job(address);
  if (!file) return errno;
  rename(name);
  return take_row(std::move(file), false);
}

void Membership::leave() {
  channels.close();
  JobLinks left = *LinksInUse();
  replace_links({});
  for (auto& link : left) link->area->has_left = true;
  if (watch_) watch_->stop();
  delete std::exchange(watch_, nullptr);
}

static void copy_figures(HostFigures& to, const HostFigures& from) {
  to.allocated = from.allocated.load();
  to.spilled = from.spilled.load();
  to.spilled_heads = from.spilled_heads.load();
  to.spilled_in_pool = from.spilled_in_pool.load();
  for (int i = 0; i < BACKINGS; ++i) to.committed[i] = from.committed[i].load();
}

// Under AllLocks.
static void count_in(const JobLinks& links) {
  copy_figures(process.own_figures, *process.host_figures[0]);
  std::fill(std::begin(process.host_figures), std::end(process.host_figures), nullptr);
  process.host_figures[0] = &process.own_figures;
  for (std::size_t i = 0; i < links.size(); ++i)
    copy_figures(*(process.host_figures[i] = links[i]->area.operator->()), process.own_figures);
}

void Membership::replace_links(JobLinks links) {
  {
    AllLocks all;
    count_in(links);
  }
  {
    Pause pause;
    follow(links.empty() ? nullptr : &links.back()->table().drops);
    const JobLinks* before =
        present.exchange(links.empty() ? &no_links : new JobLinks(std::move(links)));
    if (before != &no_links) replaced.push_back(before);
  }
  // The housekeeper may be asleep on a word in an old table, which unmapping does not disturb.
  if (!users)
    for (const JobLinks* each : std::exchange(replaced, {})) delete each;
}

// A fork shares the pages that its parent has written, and the rest stay the parent's promise.
static void note_inheritance(MemberArea& area) {
  FileText<> statm("/proc/self/statm");
  unsigned long long resident = 0, files = 0;
  std::sscanf(statm.text, "%*u %llu %llu", &resident, &files);
  area.inherited.anonymous = minus(resident, files) * SYSTEM_PAGE;
  area.inherited.allocated = process.host_figures[0]->allocated;
  for (int i = 0; i < BACKINGS; ++i)
    area.inherited.committed[i] = process.host_figures[0]->committed[i];
  HostPages::for_each_range([&](Range range) { area.inherited.pool_rss += resident_part(range); });
  // Its copies on files pass for resident while they are cached, and are none of the pool's pages.
  u64 copies = process.host_figures[0]->spilled_in_pool;
  if (copies) area.inherited.pool_rss = Mappings(own_pid_in_proc(), HostPages::holds).pool_rss;
  if (is_gvisor()) area.inherited.pool_rss = 0;  // which takes every page for resident
}

int Membership::take_row(std::shared_ptr<JobFile> file, bool is_fork) {
  JobLinks links = *LinksInUse();
  if (links.size() == MOST_JOBS) return ELOOP;
  auto link = std::make_shared<JobLink>(JobLink{std::move(file), 0, {}});
  JobTable& table = link->table();
  auto find_row = [&] {
    for (link->number = 0; link->number < std::min(table.capacity, JobTable::ROWS);
         ++link->number) {
      RowState free = RowState::Free;
      if (link->row().state.compare_exchange_strong(free, RowState::Filling)) return true;
    }
    return false;
  };
  if (!find_row()) {
    link->ask(LOOK);  // which frees the rows of those that have ended
    if (!find_row()) return EUSERS;
  }
  bool records = table.hub.is_open;
  if (!(link->area = link->file->map_area(link->number, records))) {
    link->row().state = RowState::Free;
    return errno;
  }

  MemberArea& area = *link->area.operator->();
  area.serial = ++table.joined;
  area.pid = proc_mount() == table.proc_mount ? own_pid_in_proc() : 0;
  area.inner_pid = getpid();
  area.pid_namespace = pid_namespace();
  area.is_fork = is_fork;
  area.inherited = {};
  if (is_fork) note_inheritance(area);
  area.has_left = area.is_exiting = area.attends = false;
  area.dropped = table.drops.load();
  area.granted = area.cached = area.counted_cache = 0;
  area.arrow = UNLIMITED;
  area.name.clear();
  area.obstacle.clear();
  area.closing.clear();
  area.ranges.clear();
  link->row().claimed = link->row().high = 0;
  for (Shared& level : link->row().levels) level = UNLIMITED;
  if (records) link->area.channel().reset();

  open_job_gate();
  links.push_back(link);
  replace_links(std::move(links));
  {
    std::lock_guard<std::mutex> held(mutex_);
    area.name.write(name_);
    publish_ranges(area);
  }
  raise_to(table.rows_used, link->number + 1);
  link->row().state = RowState::Live;
  if (records) channels.open(table.hub, link->area.channel());
  return 0;
}

u64 Membership::set_level(Level which, u64 nbytes, bool is_first) {
  LinksInUse links;
  if (links->empty()) return UNLIMITED;
  const JobLink& link = *links->back();
  JobTable& table = link.table();
  u64 before = table.level(which);
  if (is_first) table.for_each_row([&](u32, JobRow& row) { row.levels[which] = UNLIMITED; });
  (watch_ ? table.levels[which] : link.row().levels[which]) = nbytes;
  if (table.level(which) > before && which == SOFT_LIMIT) table.is_past_soft_limit = false;
  if (table.level(which) != before || before < nbytes) link.ask(LOOK);
  return table.level(which);
}

void Membership::rename(const std::string& name) {
  LinksInUse links;
  std::lock_guard<std::mutex> held(mutex_);
  name_ = name;
  for (auto& link : *links) link->area->name.write(name);
}

void Membership::tell_obstacle(const std::string& text) {
  LinksInUse links;
  if (links->empty()) return;
  links->back()->area->obstacle.write(text);
  links->back()->ask(LOOK);
}

void Membership::say_goodbye(const std::string& closing) {
  channels.close();
  LinksInUse links;
  for (auto& link : *links) {
    if (link == links->back()) link->area->closing.write(closing);
    if (link->table().is_supervised && link->table().is_watched())
      link->ask(closing.empty() ? LOOK : SAMPLE);
    link->area->is_exiting = true;
  }
}

void Membership::publish_ranges() {
  LinksInUse links;
  if (links->empty()) return;
  std::lock_guard<std::mutex> held(mutex_);
  for (auto& link : *links) publish_ranges(*link->area.operator->());
}

void Membership::publish_ranges(MemberArea& area) {
  area.ranges.write_in_parts([](auto&& append) {
    Range last;  // it takes in those that have no room
    u64 count = 0;
    HostPages::for_each_range([&](Range range) {
      if (++count < MemberArea::MOST_RANGES)
        append(&range, sizeof range);
      else
        last = {last.size() ? last.from : range.from, range.to};
    });
    if (last.size()) append(&last, sizeof last);
  });
}

void Membership::follow_arrow(void* pool, std::int64_t (*read)(void*), void (*release)(void*)) {
  read_arrow_ = read;
  release_arrow_ = release;
  arrow_pool_ = pool;
  attend();
}

void Membership::attend() {
  if (void* pool = arrow_pool_) {
    LinksInUse links;
    for (auto& link : *links) link->area->arrow = read_arrow_(pool);
    if (!arrow_is_followed_) arrow_is_followed_ = try_wake();
  }
}

// Those whose cache can go back with no Python.
template <typename Visit>
static void for_each_native_pool(bool with_shared, Visit&& visit) {
  if (purger.pool()) visit(*purger.pool());
  if (!with_shared) return;
  std::vector<Pool*> shared;  // they are never destroyed
  {
    SharingLock lock(sharing_mutex);
    for (auto& [token, each] : attachments)
      if (each->owner && each->owner->pool->counts_in_job()) shared.push_back(each->owner->pool);
  }
  for (Pool* pool : shared) visit(*pool);
}

static u64 releasable(bool with_shared) {
  u64 total = 0;
  for_each_native_pool(with_shared, [&](Pool& pool) { total += pool.ledger->releasable(); });
  return total;
}

u64 Membership::cached_in(const JobLink& link) {
  Pause pause;
  return releasable(true) + minus(link.table().cached, link.area->counted_cache);
}

void Membership::drop_caches() {
  Pause pause;
  drop_caches_while_paused();
}

void Membership::drop_caches_while_paused() {
  if (sees_descriptors()) collect_shared();
  for_each_native_pool(sees_descriptors(), [](Pool& pool) {
    release_cached(pool, UNLIMITED, false, KeepAddresses::Yes);
  });
  if (void* pool = arrow_pool_; pool && release_arrow_) release_arrow_(pool);
  trim_malloc();
}

// It runs whenever the housekeeper does, which is while there is a cache worth dropping.
double Membership::work() try {
  LinksInUse links;
  void* arrow = arrow_pool_;
  for (auto& link : *links) {
    if (u32 drops = link->table().drops; link->area->dropped != drops) {
      drop_caches_while_paused();
      link->area->dropped = drops;
    }
    link->area->cached = releasable(sees_descriptors());
    if (arrow) link->area->arrow = read_arrow_(arrow);
  }
  if (links->empty()) arrow_is_followed_ = false;
  return arrow && arrow_is_followed_ ? 0.04 : NEVER;
} catch (const std::bad_alloc&) {
  return 0.1;
}

void Membership::before_fork() {
  mutex_.lock();
  copy_figures(process.own_figures, *process.host_figures[0]);
  process.forks += present != &no_links;
}

void Membership::after_fork(bool in_child) {
  mutex_.unlock();
  if (!in_child) return;
  process.host_figures[0] = &process.own_figures;
  count_in({});
  users = 0;
  inherited_ = present.exchange(&no_links);
  follow(nullptr);
  cancel();
  arrow_is_followed_ = false;
  watch_ = nullptr;  // its thread is not here
}

void Membership::rejoin_in_child() {
  if (inherited_ == &no_links) return;
  // The parent's areas stay mapped if a thread of its was holding them.
  for (auto& link : *inherited_) take_row(link->file, true);
  delete inherited_;
}

Membership& membership = *new Membership;

static const bool observes_housekeeper = (housekeeper_observer = [](bool running) {
  LinksInUse links;
  for (auto& link : *links) link->area->attends = running;
});

static ForkHandlers row_handlers(
    ForkStage::JobRow, [] { membership.before_fork(); },
    [](bool in_child) { membership.after_fork(in_child); });
static ForkHandlers rejoin_handlers(ForkStage::Rejoin, nullptr, [](bool in_child) {
  if (in_child) membership.rejoin_in_child();
});

}  // namespace dm
