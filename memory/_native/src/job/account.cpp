#include "job/account.hpp"

namespace dm {

static u64 changed(u64 base, std::int64_t change) {
  return std::max<std::int64_t>(base + change, 0);
}

ProcessAccount::ProcessAccount(u32 pid, const ProcessCounters& first, bool inherits) : now(first) {
  figures.pid = pid;
  figures.name = process_name(pid);
  if (!inherits) return;
  // Until a sample, what a fork has inherited counts for its parent.
  then_.anonymous = inheritable_ = now.anonymous;
  is_new_fork_ = true;
}

void ProcessAccount::set_area(MemberArea* area) {
  area_ = area;
  figures.joined = area;
  granted_ = unwritten_of_parent_ = figures.copied = 0;
  figures.inherited = area ? area->inherited.allocated : 0;
  heads_ = area ? area->spilled_heads.load() : 0;
  shared_committed_ = committed(SHARED_PAGES);
  if (!area || !area->is_fork) return;
  unwritten_of_parent_ = minus(area->inherited.committed[HOST_PAGES], area->inherited.pool_rss);
  shared_committed_ = area->inherited.committed[SHARED_PAGES];
  // A sample from before it had an area could not tell its pool's pages, so it starts afresh.
  mappings_ = {};
  is_new_fork_ = true;
  other_change_ = 0;
  if (area->inherited.anonymous) then_.anonymous = area->inherited.anonymous;
  inheritable_ = then_.anonymous;
  pool_rss_ = std::min(area->inherited.pool_rss, then_.anonymous);
}

u64 ProcessAccount::committed(Backing backing) const {
  return area_ ? std::min<u64>(area_->committed[backing], now.size) : 0;
}

bool ProcessAccount::read_counters() {
  ProcessCounters before = std::exchange(now, ProcessCounters(figures.pid));
  if (now.started != before.started) now = {};  // another process has its number
  double since = seconds_now() - std::exchange(read_at_, seconds_now());
  bool has_run =
      now.ticks != before.ticks || now.wakes != before.wakes || now.faults != before.faults;
  if (has_run && !(area_ && area_->is_exiting)) figures.busy += since;
  bool has_moved = before.stack && now.stack && before.stack != now.stack;
  if (!now.size || (!has_moved && now.has_executed == before.has_executed)) return false;
  mappings_ = {};
  start_from({}, 0);
  inheritable_ = 0;
  figures.name = process_name(figures.pid);
  figures.files.clear();
  return true;
}

bool ProcessAccount::seems_to_borrow(const ProcessAccount& parent) const {
  auto is_near = [](u64 a, u64 b) { return distance(a, b) < b / 32; };
  return !now.has_executed && !area_ && seconds_now() < first_seen_ + 2 &&
         is_near(now.files, parent.now.files) && is_near(now.anonymous, parent.now.anonymous);
}

void ProcessAccount::start_from(const ProcessCounters& counters, u64 pool_rss) {
  then_ = counters;
  pool_rss_ = std::min(pool_rss, counters.anonymous);
  other_change_ = 0;
  shared_committed_ = committed(SHARED_PAGES);
  granted_ = area_ ? area_->granted.load() : 0;
  heads_ = area_ ? area_->spilled_heads.load() : 0;
}

bool ProcessAccount::sample() {
  if (is_borrowing || !now.size) return true;
  std::string bytes = area_ ? area_->ranges.read() : "";
  std::vector<Range> ranges(bytes.size() / sizeof(Range));
  bytes.copy(reinterpret_cast<char*>(ranges.data()), ranges.size() * sizeof(Range));
  Mappings found(figures.pid, [&](u64 address) {
    auto above = std::partition_point(ranges.begin(), ranges.end(),
                                      [=](Range each) { return each.to <= address; });
    return above != ranges.end() && above->from <= address;
  });
  is_new_fork_ = false;
  if (!area_) figures.name = process_name(figures.pid);
  if (!found.is_readable) return true;  // another user's, whose counters have to do
  ProcessCounters counters = now;
  counters.anonymous = found.anonymous_rss;
  start_from(counters, found.pool_rss);
  inheritable_ = minus(found.anonymous_rss, found.anonymous + found.lazily_freed);
  inheritable_ = std::min(2 * inheritable_, found.anonymous_rss);  // a share is a half at most

  if (area_ && area_->is_fork && !is_gvisor()) {
    u64 at_fork = minus(area_->inherited.anonymous, area_->inherited.pool_rss);
    u64 added = minus(minus(found.anonymous_rss, found.pool_rss), at_fork);
    figures.copied = minus(found.other_own, added);
  }

  auto& files = figures.files;
  files.assign(found.files.begin(), found.files.end());
  std::sort(files.begin(), files.end(),
            [](auto& a, auto& b) { return a.second.resident > b.second.resident; });
  if (files.size() > 5) {
    auto is_clean = [](auto& file) { return file.second.written < 8 * MiB; };
    files.erase(std::remove_if(files.begin() + 5, files.end(), is_clean), files.end());
  }
  bool maps_job = std::any_of(found.anonymous_files.begin(), found.anonymous_files.end(),
                              [](auto& path) { return path.find(JobFile::NAME) != path.npos; });
  found.files.clear();
  found.anonymous_files.clear();
  mappings_ = std::move(found);
  return maps_job || !area_;
}

void ProcessAccount::estimate() {
  if (is_borrowing || !now.size) {
    written = promised = anonymous = written_doubt = promised_doubt = drift = maybe_copied = 0;
    return;
  }
  // The counters do not say whether new pages are the pool's. But no more of them are than it has
  // committed, and it keeps those that it had unless it has shrunk.
  u64 paged = committed(HOST_PAGES), other_rss = then_.anonymous - pool_rss_;
  std::int64_t growth = now.anonymous - then_.anonymous;
  std::int64_t least = now.anonymous - paged - other_rss;
  std::int64_t most = now.anonymous - std::min(pool_rss_, paged) - other_rss;
  if (u64 heads = area_ ? area_->spilled_heads.load() : 0; heads != heads_)
    other_change_ += heads - std::exchange(heads_, heads);
  other_change_ = std::clamp(other_change_, least, most);
  std::int64_t pool_change = growth - other_change_;
  u64 pool_rss = changed(pool_rss_, pool_change), unwritten = minus(paged, pool_rss);

  // What is committed outside the pool's own mappings is taken to be written, as far as it can be.
  u64 plain = committed(OTHER_PRIVATE);
  u64 own_plain = area_ ? minus(plain, area_->inherited.committed[OTHER_PRIVATE]) : 0;
  u64 may_be_plain = minus(now.anonymous, pool_rss) + minus(now.shared, committed(SHARED_PAGES));
  unwritten_of_parent_ = std::min(unwritten_of_parent_, unwritten);
  promised = unwritten - unwritten_of_parent_ + minus(own_plain, may_be_plain);

  // Our shared pages are resident from their commit.
  std::int64_t shared_change = committed(SHARED_PAGES) - shared_committed_;
  u64 shared = mappings_.is_readable ? changed(mappings_.shared, shared_change) : now.shared;
  anonymous = changed(mappings_.anonymous, growth);
  written = anonymous + shared;

  // A common page that is copied, or given up and replaced, does not show in the counters.
  u64 faulted = minus(minus(now.faults, then_.faults) * SYSTEM_PAGE, changed(0, growth));
  u64 granted = area_ ? minus(area_->granted, granted_) : 0;
  u64 replaced = faulted + minus(granted, changed(0, pool_change)) + changed(0, -growth);
  u64 newly_shared =
      mappings_.is_readable ? minus(now.shared, changed(then_.shared, shared_change)) : 0;
  if (is_new_fork_) replaced = inheritable_;  // its parent may have let go of all that
  maybe_copied = std::min(inheritable_, faulted);
  written_doubt = std::min(inheritable_, replaced) + newly_shared;
  promised_doubt = changed(0, pool_change) + mappings_.lazily_freed;
  drift = distance(now.files, then_.files) + distance(now.shared, then_.shared) + written_doubt +
          changed(0, pool_change);

  u64 other = changed(mappings_.other, other_change_), plain_part = std::min(plain, other);
  figures.pool = changed(mappings_.pool, pool_change) + plain_part;
  figures.other = other - plain_part;
  figures.shared = shared;
  figures.mapped_files = mappings_.mapped_files;
  figures.used = written + promised;
  figures.allocated = area_ ? area_->allocated.load() : 0;
  figures.inherited = std::min(figures.inherited, figures.allocated);
  figures.heap = minus(minus(now.anonymous, pool_rss), plain);
  figures.own =
      changed(mappings_.other_own + minus(mappings_.pool_rss, mappings_.pool_shared), growth);
  figures.arrow = area_ ? area_->arrow.load() : UNLIMITED;
  if (area_) figures.name = area_->name.read();
}

}  // namespace dm
