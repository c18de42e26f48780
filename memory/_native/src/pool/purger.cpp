#include "pool/purger.hpp"

#include "os/fork.hpp"

namespace dm {

CacheWatch::CacheWatch(Pool& pool, double idle_seconds, const char* root)
    : pool_(pool), ledger_(*pool.ledger), idle_seconds_(idle_seconds), root_(root) {
  Lock lock(pool_);
  ledger_.needed_high = ledger_.recent_need();
  std::fill_n(ledger_.needed_history, 5, 0);
}

std::optional<double> CacheWatch::look() {
  u64 resident = resident_bytes(), reserved, high;
  double now = seconds_now();
  {
    Lock lock(pool_);
    if (ledger_.purgeable >= WORTH_WATCHING) last_cached_ = now;
    if (now - last_cached_ > 0.5) {
      pool_.wakes_purger = true;
      return std::nullopt;
    }
    reserved = ledger_.reserved.current;
    high = std::exchange(ledger_.needed_high, ledger_.needed());
    ledger_.needed_history[0] = std::max(ledger_.needed_history[0], high);
    high += ledger_.churn_slack;
  }
  // What the process would have come to without the cache, at its fullest since the last look.
  resident_peak_ = std::max(resident_peak_, minus(resident, minus(reserved, high)));
  // The margin covers the slack that growth allows, so the two do not undo each other's work.
  u64 ours = std::min(reserved, resident), margin = 12 * MiB + ours / 48;
  // Growth is likely to go on, so the cache yields as much again as the last step took.
  u64 step = minus(resident, std::exchange(last_resident_, resident));
  u64 growth = resident > resident_peak_ + margin ? resident - resident_peak_ + step : 0;
  // Cached pages that were never touched free nothing, so after a purge it looks again at once.
  if (release_cached(pool_, std::max(growth, container_shortage(now)))) return 0;
  if (now >= next_tick_) tick(now);
  // A process that grows at 4 GiB a second overshoots by little more than the margin.
  double pause = std::min(double(16 * MiB + ours / 32) / (4 * GiB), 0.05);
  return std::clamp(next_tick_ - now, 0.001, pause);
}

u64 CacheWatch::container_shortage(double now) {
  if (now >= next_limits_) {
    container_.emplace(root_);
    next_limits_ = now + 1;
  }
  u64 shortage = 0;
  for (int i = 0; i < container_->count; ++i) {
    const ContainerLimit& each = container_->limits[i];
    u64 safe = each.limit - std::max(each.limit / 10, std::min(64 * MiB, each.limit / 4));
    if (each.charged() > safe) shortage = std::max(shortage, minus(each.used(), safe));
  }
  return shortage;
}

void CacheWatch::tick(double now) {
  next_tick_ = now + tick_seconds();
  u64 idle;
  {
    Lock lock(pool_);
    u64* history = ledger_.needed_history;
    std::copy_backward(history, history + 4, history + 5);
    history[0] = 0;
    // The slack has to be earned anew, and goes at once when the churn has stopped.
    bool is_active = std::exchange(last_allocations_, ledger_.allocations) != ledger_.allocations;
    ledger_.churn_slack = is_active ? ledger_.churn_slack - ledger_.churn_slack / 32 : 0;
    u64 kept = ledger_.recent_need() + ledger_.churn_slack;
    idle = minus(ledger_.reserved.current, round_up(kept, GRANULE));
    if (idle >= ledger_.purgeable && ledger_.recent_need() == ledger_.needed()) idle = UNLIMITED;
  }
  if (++ticks_ >= 4 && idle_seconds_ >= 0) release_cached(pool_, idle);
  resident_peak_ = std::min(resident_peak_, resident_bytes());
}

void Purger::watch(Pool& pool, double idle_seconds, const std::string& root) {
  {
    Pause pause;
    serve(&pool);
    idle_seconds_ = idle_seconds;
    root_ = root;
  }
  if (Lock lock(pool); pool.ledger->purgeable < WORTH_WATCHING) return;
  if (pool.wakes_purger.exchange(false) && !wake()) pool.wakes_purger = true;
}

void Purger::forget(Pool& pool) {
  if (pool_ != &pool) return;
  Pause pause;
  if (pool_ == &pool) serve(nullptr);
}

void Purger::wake_from_free(Pool& pool) {
  if (pool_ != &pool || seconds_now() < next_try_ || !pool.wakes_purger.exchange(false)) return;
  errno = 0;
  if (try_wake()) return;
  if (errno) next_try_ = seconds_now() + 1;
  pool.wakes_purger = true;
}

void Purger::before_fork() {
  serve(pool_);
  if (pool_) release_cached(*pool_, UNLIMITED);
}

void Purger::serve(Pool* pool) {
  cancel();
  watch_.reset();
  if (Pool* last = pool_.exchange(pool)) last->wakes_purger = false;
  if (pool) pool->wakes_purger = true;
}

double Purger::work() {
  if (!pool_) return NEVER;
  if (!watch_) watch_.emplace(*pool_, idle_seconds_, root_.c_str());
  if (std::optional<double> pause = watch_->look()) return *pause;
  watch_.reset();
  return NEVER;
}

Purger& purger = *new Purger;

static ForkHandlers fork_handlers(ForkStage::Cache, [] { purger.before_fork(); }, nullptr);

}  // namespace dm
