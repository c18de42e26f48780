// The accounts of one place: its counters, its limit and its tags.
#pragma once

#include <string>
#include <vector>

#include "pool/nodes.hpp"
#include "pool/process.hpp"

namespace dm {

// Written under the lock, and read without it.
class AtomicCount {
 public:
  operator u64() const { return value_.load(std::memory_order_relaxed); }
  void operator=(u64 value) { value_.store(value, std::memory_order_relaxed); }

 private:
  std::atomic<u64> value_{0};
};

// The private peak of one `measure` scope.
struct PeakScope {
  u64 start = 0;
  AtomicCount peak;
  PeakScope* next = nullptr;
};

struct Gauge {
  AtomicCount current, peak;
  PeakScope* scopes = nullptr;

  void add(u64 n) {
    u64 now = current + n;
    current = now;
    if (now > peak) peak = now;
    for (PeakScope* scope = scopes; scope; scope = scope->next)
      if (now > scope->peak) scope->peak = now;
  }

  void subtract(u64 n) { current = current - n; }
};

struct Account {
  const Tag* tag = nullptr;
  u64 current = 0, peak = 0;
  u64 rounding = 0;
  u64 parked = 0;  // a part of `current`
  // A budget that names this place. Only that counts parked bytes, and the tag's own limit does
  // not.
  bool has_budget = false;
  u64 budget = 0;

  u64 limit(const Tag* own) const { return has_budget ? budget : own->limit.load(); }
  u64 counted() const { return current + rounding - (has_budget ? 0 : parked); }
};

// By tag id. It grows by chunks of doubling size, so that nothing is copied under the lock.
class Accounts {
 public:
  ~Accounts();

  // Without the lock, before any other use of these tags. False if there is no memory.
  bool open(const TagSet& set);
  bool open(const Tag* tag);

  // Under the lock, so that its id can be another tag's.
  void close(const Tag* tag) {
    if (chunks_[chunk_of(tag->id)]) (*this)[tag] = {};
  }

  Account& operator[](const Tag* tag) const {
    unsigned k = chunk_of(tag->id);
    return chunks_[k].load()[tag->id + FIRST - (u64{1} << k)];
  }

  // Calls `visit` with a few accounts at a time. It takes the lock itself, if it needs it.
  template <typename Visit>
  void in_steps(Visit&& visit) const {
    for (unsigned k = 0; k < 64; ++k)
      if (Account* chunk = chunks_[k])
        for (u64 at = 0; at < u64{1} << k; at += FIRST) visit(chunk + at, chunk + at + FIRST);
  }

  static constexpr u64 FIRST = 64;

 private:
  static unsigned chunk_of(u64 id) { return 63 - __builtin_clzll(id + FIRST); }

  std::atomic<Account*> chunks_[64] = {};
};

struct Totals {
  u64 allocated, allocated_peak, reserved, reserved_peak, cached, limit;
  u64 allocations, frees, failures, segments;
};

enum class Memory : u8 { Device, Private, Shared, Disk };

struct Ledger : Noted {
  Ledger(const std::string& name, Memory memory);
  ~Ledger();

  // All that a hit in the thread cache writes is here, in two cache lines.
  alignas(64) Mutex mutex;  // see lock.hpp
  Garbage* garbage = nullptr;
  Gauge allocated;
  u64 limit = UNLIMITED;
  // What the whole pages of Buffers take beyond their bytes. Limits and budgets count it too.
  u64 rounding = 0;
  u64 allocations = 0, frees = 0;
  u64 used = 0;           // the padded sizes of all blocks that are live or pending
  u64 thread_cached = 0;  // see thread_cache.hpp

  bool in_job = false;  // `allocated` counts in the process's HostFigures too
  Gauge reserved;       // committed bytes
  u64 purgeable = 0;    // the part of those that could go back now: see cache.hpp
  u64 releasing = 0;    // the part that is on its way back, behind a stream
  // The high-water mark of `needed`: since the purger's last look, and in its last few ticks.
  u64 needed_high = 0, needed_history[5] = {};
  // Cache that is kept beyond that, since purged holes keep being committed again: see grow_pages.
  u64 churn_slack = 0;
  u64 failures = 0, segments = 0;
  AtomicCount tracked;  // how many of `allocations` were torch's own tensors: see tracker.hpp
  AtomicCount spilled;  // the part of `reserved` that is on files: see hooks/spill.hpp
  std::atomic<bool> caps_torch{false};  // torch holds the segments that it reserves to the limit
  const std::string name;
  const Memory memory;
  Ledger* next = nullptr;  // among the process's
  Accounts accounts;
  Nodes nodes;

  bool is_ram() const { return memory == Memory::Private || memory == Memory::Shared; }
  u64 cached() const { return minus(reserved.current, used); }
  // What the place cannot do without: its blocks, and the gaps that share their pages.
  u64 needed() const { return reserved.current - purgeable - releasing; }
  void note_need() { needed_high = std::max(needed_high, needed()); }

  u64 recent_need() const {
    return std::max(needed_high, *std::max_element(needed_history, needed_history + 5));
  }

  // After a purge that was asked for, so that growth does not build the cache up again.
  void lower_recent_need();

  // `old` is a charge that this one would replace.
  bool over_limit(const Charge& charge, const Charge& old = {}) const {
    return charge.nbytes > minus(limit, allocated.current + rounding - old.nbytes);
  }

  // `tag` is one of the charge's.
  bool over_budget(const Tag* tag, const Charge& charge, const Charge& old) const {
    const Account& account = accounts[tag];
    if (charge.tags->is_parked && !account.has_budget) return false;
    bool replaced = old.tags && std::count(old.tags->tags.begin(), old.tags->tags.end(), tag);
    u64 others = minus(account.counted(), replaced ? old.nbytes : 0);
    return charge.nbytes > minus(account.limit(tag), others);
  }

  const Tag* over_budget(const Charge& charge, const Charge& old = {}) const {
    if (!DM_OBSERVED(charge.tags)) return nullptr;
    for (const Tag* tag : charge.tags->tags)
      if (over_budget(tag, charge, old)) return tag;
    return nullptr;
  }

  bool admits(const Charge& charge, const Charge& old = {}) const {
    return !over_limit(charge, old) && !over_budget(charge, old);
  }

  void add_charge(const Charge& charge) {
    allocated.add(charge.nbytes);
    ++allocations;
    if (DM_OBSERVED(in_job)) count_allocated_in_jobs(charge.nbytes);
    if (!DM_OBSERVED(charge.tags)) return;
    for (const Tag* tag : charge.tags->tags) {
      Account& account = accounts[tag];
      account.tag = tag;
      account.current += charge.nbytes;
      if (charge.tags->is_parked) account.parked += charge.nbytes;
      account.peak = std::max(account.peak, account.current);
    }
  }

  void remove_charge(const Charge& charge) {
    allocated.subtract(charge.nbytes);
    ++frees;
    if (DM_OBSERVED(in_job)) count_allocated_in_jobs(-charge.nbytes);
    if (!DM_OBSERVED(charge.tags)) return;
    for (const Tag* tag : charge.tags->tags) {
      accounts[tag].current -= charge.nbytes;
      if (charge.tags->is_parked) accounts[tag].parked -= charge.nbytes;
    }
  }

  // `change` may wrap round, to subtract.
  void add_rounding(const Charge& charge, u64 change) {
    rounding += change;
    for (std::size_t i = 0; charge.tags && i < charge.tags->tags.size(); ++i)
      accounts[charge.tags->tags[i]].rounding += change;
  }

  // The methods from here on take the lock themselves.

  void set_limit(u64 nbytes);
  // A tag's on this place alone. With `has_budget` false, the tag's own limit holds again.
  void set_budget(const Tag* tag, bool has_budget, u64 nbytes);
  u64 budget(const Tag* tag);
  void open_scope(Gauge& gauge, PeakScope* scope);
  u64 close_scope(Gauge& gauge, PeakScope* scope);

  // What one more request could get under the limit and the budgets of the open tags.
  u64 room();

  // The part of the cache that could go back to the source.
  u64 releasable();
  Totals read_totals();

  // Those of the tags that have been charged here.
  std::vector<Account> read_accounts();
  void reset_peaks();
};

// From now on the host places ask it, and keep the process's `allocated` up to date.
void set_gate(Gate* gate);

// On every place, so that its id can be another tag's.
void close_accounts(const Tag* tag);
bool is_referenced(const TagSet& set);

}  // namespace dm
