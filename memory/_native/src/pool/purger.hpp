// The chore that gives the host's cache back unasked: when the process grows by another route,
// when its container nears its limit, and when the cache has been idle for a while.
//
// It runs only while there is a cache worth watching.
#pragma once

#include <optional>

#include "os/housekeeper.hpp"
#include "os/pressure.hpp"
#include "pool/release.hpp"

namespace dm {

constexpr u64 WORTH_WATCHING = 8 * MiB;

// One pool's cache, one look at a time.
class CacheWatch {
 public:
  CacheWatch(Pool& pool, double idle_seconds, const char* root);

  // Gives the seconds until the next look, or nothing once there is no cache to watch.
  std::optional<double> look();

 private:
  // How far the tightest limit is from having a tenth of its room free, or 64 MiB of a small one's.
  u64 container_shortage(double now);

  // Memory is idle when it lies above the most that was needed over four ticks. Going by the
  // total, and not by block, a small busy block cannot keep a large idle neighbour alive.
  void tick(double now);

  double tick_seconds() const { return idle_seconds_ < 0 ? 2.5 : idle_seconds_ / 4; }

  Pool& pool_;
  Ledger& ledger_;
  const double idle_seconds_;  // negative: never
  const char* root_;
  u64 resident_peak_ = resident_bytes(), last_resident_ = resident_peak_, last_allocations_ = 0,
      ticks_ = 0;
  double last_cached_ = seconds_now(), next_tick_ = last_cached_ + tick_seconds(), next_limits_ = 0;
  std::optional<ContainerLimits> container_;
};

class Purger final : public Chore {
 public:
  // From now on it serves this pool, and no other.
  void watch(Pool& pool, double idle_seconds, const std::string& root);
  void forget(Pool& pool);

  // A free must not wait. Another will follow if this one comes at a bad moment.
  void wake_from_free(Pool& pool);

  // The cache goes back first. The child then has nothing to copy, and the parent is spared
  // copy-on-write faults on it.
  void before_fork();

  // It changes only under a Pause.
  Pool* pool() const { return pool_; }

 private:
  void serve(Pool* pool);
  double work() override;

  std::atomic<Pool*> pool_{nullptr};
  std::atomic<double> next_try_{0};
  double idle_seconds_ = -1;
  std::string root_;
  std::optional<CacheWatch> watch_;
};

extern Purger& purger;

}  // namespace dm
