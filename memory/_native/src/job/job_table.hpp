// The table that the processes of a job have in common: what each holds, and the job's limit.
//
// It lies in an anonymous file, and has no lock, since a process may be killed at any point. A
// member writes its own row, and holds a lock on one byte of the file for as long as it lives. The
// member that holds byte 0 leads: it keeps the rows of the guests,
// which are Python descendants that have not loaded the library.
#pragma once

#include <string>

#include "pool/process.hpp"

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

struct alignas(64) JobRow : HostFigures {
  static constexpr int FILES = 5;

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

  // Empties it, but for the exact figures, which are taken over.
  void continue_from(const HostFigures& before);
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
  u64 set_limit(u64 nbytes, bool may_raise, bool is_ceiling);

  template <typename Visit>
  void for_each_row(Visit&& visit) {
    for (u32 i = 0; i < member_count; ++i)
      if (members[i].pid) visit(members[i]);
    for (u32 i = 0; i < guest_count; ++i)
      if (guests()[i].pid) visit(guests()[i]);
  }

  u64 used(bool with_claims = false);

  // Shares of inherited pages add up only once all have answered. A stopped process never does.
  bool is_between_rounds();
  void note_peak();
};

// Null outside a job.
extern std::atomic<JobTable*> job_table;

extern std::atomic<u32> job_users;

// The present table, or null. It stays mapped while this lives, also if the process leaves the job.
class JobInUse {
 public:
  JobInUse() {
    ++job_users;
    table_ = job_table;
  }
  ~JobInUse() { --job_users; }
  JobInUse(const JobInUse&) = delete;

  JobTable* table() const { return table_; }

 private:
  JobTable* table_;
};

extern JobRow lone_row;
// This process's row, which changes under AllLocks.
extern std::atomic<JobRow*> own_row;

}  // namespace dm
