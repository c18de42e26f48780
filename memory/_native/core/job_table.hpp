// The table that the processes of a job have in common: what each holds, and the job's limit.
//
// It lies in an anonymous file, and has no lock, since a process may be killed at any point. A
// member writes its own row, and holds a lock on one byte of the file for as long as it lives. The
// member that holds byte 0 leads: it keeps the rows of the guests,
// which are Python descendants that have not loaded the library.
#pragma once

#include <string>

#include "lock.hpp"

namespace dm {

using Shared = std::atomic<u64>;
using SharedChange = std::atomic<std::int64_t>;

// Text that another process may be changing. A reader gets a mixture at worst.
template <u64 SIZE>
class SharedText {
 public:
  void operator=(const std::string& text) {
    u64 skipped = minus(text.size(), SIZE - 1);  // the end of a path says more than its start
    for (u64 i = 0; i <= text.size() - skipped; ++i) chars_[i] = text.c_str()[skipped + i];
  }

  std::string read() const {
    std::string text;
    for (char c; text.size() < SIZE - 1 && (c = chars_[text.size()]);) text += c;
    return text;
  }

 private:
  std::atomic<char> chars_[SIZE];
};

// Where the pages that a pool has committed lie.
enum Backing { HOST_PAGES, OTHER_PRIVATE, SHARED_PAGES, BACKINGS };

struct alignas(64) JobRow {
  static constexpr int FILES = 5;

  // Exact, and written under the pool's lock.
  Shared allocated, committed[BACKINGS];
  Shared claimed;  // by requests that are about to commit

  alignas(64) std::atomic<u32> pid;  // 0: the row is free
  std::atomic<u32> answered;         // the last round that it has served
  SharedText<64> name;

  // From the last sample of its mappings.
  Shared pool, shared, mapped_files, other, arrow, cached;  // `arrow` is UNLIMITED without Arrow
  SharedChange rest;  // its unreclaimable PSS, less what it has committed and made resident
  Shared pool_rss, other_rss, unpaged, file_rss, faults, sample_ns;
  struct {
    Shared resident;
    SharedText<248> path;
  } files[FILES];

  std::atomic<u32> version;  // odd while it is being sampled

  // The change since then, as far as the kernel's cheap counters show it.
  SharedChange pool_change, other_change;

  u64 all_committed() const { return committed[0] + committed[1] + committed[2]; }
  std::int64_t used() const { return all_committed() + rest + other_change; }

  // Empties it, but for the exact figures, which are taken from another row.
  void continue_from(const JobRow& before) {
    allocated = before.allocated.load(), claimed = 0;
    for (int i = 0; i < BACKINGS; ++i) committed[i] = before.committed[i].load();
    for (Shared* each : {&pool, &shared, &mapped_files, &other, &cached, &sample_ns}) *each = 0;
    for (auto& file : files) file.resident = 0;
    version = 0, arrow = UNLIMITED, rest = pool_change = other_change = 0;
  }
};

struct JobTable {
  static constexpr u32 ROWS = 2048;

  Shared limit, ceiling;  // no process can raise the first above the second
  Shared peak;
  // In a round every member samples itself. Those up to `drop_round` give up their caches first.
  std::atomic<u32> round, drop_round;
  std::atomic<double> round_began;
  std::atomic<u32> joined;      // counts the members, dead ones too
  std::atomic<bool> overgrown;  // what cannot be refused has taken the job past its limit
  std::atomic<u32> member_count, guest_count;  // the rows that have ever been used
  u32 capacity;  // of members, and of guests. It is ROWS, unless files must be smaller.
  JobRow members[2 * ROWS];

  JobRow* guests() { return members + capacity; }

  // Gives the limit that holds now.
  u64 set_limit(u64 nbytes, bool may_raise, bool is_ceiling) {
    if (is_ceiling) ceiling = std::min<u64>(ceiling, nbytes);
    nbytes = std::min<u64>(nbytes, ceiling);
    for (u64 seen = limit;
         (may_raise || nbytes < seen) && !limit.compare_exchange_weak(seen, nbytes);)
      continue;
    return limit;
  }

  template <typename Visit>
  void for_each_row(Visit&& visit) {
    for (u32 i = 0; i < member_count; ++i)
      if (members[i].pid) visit(members[i]);
    for (u32 i = 0; i < guest_count; ++i)
      if (guests()[i].pid) visit(guests()[i]);
  }

  u64 used(bool with_claims = false) {
    std::int64_t total = 0;
    for_each_row(
        [&](JobRow& row) { total += row.used() + (with_claims ? row.claimed.load() : 0); });
    return std::max<std::int64_t>(total, 0);
  }

  // Shares of inherited pages add up only once all have answered. A stopped process never does.
  bool is_between_rounds() {
    if (seconds_now() > round_began + 2) return true;
    return std::all_of(members, members + member_count,
                       [&](JobRow& row) { return !row.pid || row.answered == round; });
  }

  void note_peak() {
    if (u64 now = used(); now > peak && is_between_rounds()) raise_to(peak, now);
  }
};

// Null outside a job.
inline std::atomic<JobTable*> job_table{nullptr};

// The present table, or null. It stays mapped while this lives, also if the process leaves the job.
class JobInUse {
 public:
  static inline std::atomic<u32> count{0};

  JobInUse() { ++count, table_ = job_table; }
  ~JobInUse() { --count; }
  JobInUse(const JobInUse&) = delete;

  JobTable* table() const { return table_; }

 private:
  JobTable* table_;
};

inline JobRow lone_row{};
// This process's row, which changes under the lock.
inline std::atomic<JobRow*> own_row{&lone_row};

// Under the lock.
inline void add_to(Shared& figure, u64 change) {
  figure.store(figure.load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
}

}  // namespace dm
