// One process's part of `used`, seen from outside: what it has *written*, and what its pools have
// committed and not yet written, which is *promised*.
//
// A sample of its mappings is exact and slow. Between two, it is followed by the kernel's counters.
#pragma once

#include "job/figures.hpp"
#include "job/table.hpp"

namespace dm {

class ProcessAccount {
 public:
  // `inherits`: it is a fork of another process of the job.
  ProcessAccount(u32 pid, const ProcessCounters& first, bool inherits);

  // The area must stay mapped until it is replaced. It may be null.
  void set_area(MemberArea* area);
  MemberArea* area() const { return area_; }

  // True if it has become another program.
  bool read_counters();
  // False if it has an area, and no longer maps the job's file.
  bool sample();
  void estimate();

  // All its pages may now be another process's too.
  void note_fork() { inheritable_ = now.anonymous; }
  // Between a vfork and the exec, a child reports its parent's memory as its own.
  bool seems_to_borrow(const ProcessAccount& parent) const;
  // What the others' shares would grow by if it ended.
  u64 share_of_common() const { return std::min(written, inheritable_ / 2) + mappings_.shared; }
  u64 shared_with_forks() const { return now.size ? mappings_.pool_shared : 0; }
  u64 lazily_freed() const { return mappings_.lazily_freed; }

  ProcessCounters now;
  ProcessFigures figures;
  u64 written = 0, promised = 0, anonymous = 0;
  u64 written_doubt = 0, promised_doubt = 0;  // by how much those two may be too low
  u64 drift = 0;                              // by how much its other figures may be off
  u64 maybe_copied = 0;                       // the part of `written_doubt` that its faults suggest
  bool is_borrowing = false;

 private:
  void start_from(const ProcessCounters& counters, u64 pool_rss);
  u64 committed(Backing backing) const;

  MemberArea* area_ = nullptr;
  const double first_seen_ = seconds_now();
  double read_at_ = first_seen_;
  bool is_new_fork_ = false;  // what it has inherited still counts for its parent
  Mappings mappings_;

  // As of the last sample.
  ProcessCounters then_;
  u64 pool_rss_ = 0, shared_committed_ = 0, granted_ = 0, heads_ = 0;
  u64 inheritable_ = 0;  // its private pages that others may have too
  std::int64_t other_change_ = 0;

  u64 unwritten_of_parent_ = 0;  // which count for the parent alone
};

}  // namespace dm
