// What the processes of a job have in common: a table, and after it an area for each member.
//
// They lie in an anonymous file, and have no lock, since a process may be killed at any point. A
// member writes its own row and area, and the watch writes the figures. Members keep no descriptor:
// a mapping is all that a fork needs to reach an area of its own.
#pragma once

#include <memory>

#include "job/spill_figures.hpp"
#include "pool/process.hpp"
#include "record/channel.hpp"

namespace dm {

using Shared = std::atomic<u64>;

// Text that another process may be changing.
template <u64 SIZE>
class SharedText {
 public:
  // What does not fit is left out.
  void write(const std::string& text) {
    write_in_parts([&](auto&& append) { append(text.data(), text.size()); });
  }

  // `fill(append)` calls `append(data, size)` for each part.
  template <typename Fill>
  void write_in_parts(Fill&& fill) {
    u32 seen = version_, size = 0;
    for (int tries = 0; tries < TRIES; ++tries, seen = version_) {
      if (seen % 2 == 0 && version_.compare_exchange_strong(seen, seen + 1)) break;
      usleep(100);
    }
    fill([&](const void* data, u64 more) {
      for (u64 i = 0; i < more && size < SIZE; ++i)
        chars_[size++].store(static_cast<const char*>(data)[i], std::memory_order_release);
    });
    size_ = size;
    version_ = (seen | 1) + 1;
  }

  std::string read() const {
    for (int tries = 0;; ++tries, usleep(100)) {
      u32 seen = version_;
      std::string text(std::min<u64>(size_, SIZE), 0);
      for (u64 i = 0; i < text.size(); ++i) text[i] = chars_[i].load(std::memory_order_acquire);
      if ((seen % 2 == 0 && version_ == seen) || tries == TRIES) return text;
    }
  }

  void clear() { version_ = size_ = 0; }
  static constexpr u64 MOST = SIZE;

 private:
  static constexpr int TRIES = 2000;  // a writer that takes longer has been killed
  std::atomic<u32> version_, size_;
  std::atomic<char> chars_[SIZE];
};

enum Level { LIMIT, SOFT_LIMIT, LEVELS };

// What a member can ask of the watch. Each includes those before it.
enum Depth {
  LOOK,    // at the kernel's counters, which is quick
  SAMPLE,  // every process's mappings
  DROP,    // all caches first
  DEPTHS
};

// The numbers of requests wrap round.
inline bool is_later(u32 a, u32 b) { return std::int32_t(a - b) > 0; }

inline void move_on(std::atomic<u32>& number, u32 to) {
  for (u32 seen = number; is_later(to, seen) && !number.compare_exchange_weak(seen, to);) continue;
}

enum class RowState : u32 {
  Free,
  Filling,
  Live,
  Gone,  // and its channel has not been drained yet
};

struct JobRow {
  std::atomic<RowState> state;
  Shared claimed;         // by requests that are about to commit
  Shared high;            // the most that the job has used since the member cleared this
  Shared levels[LEVELS];  // its own wishes, which end with it
};

struct MemberArea : HostFigures {
  static constexpr u64 MOST_RANGES = 1024;

  // These are set before its row is live.
  u64 serial;
  u32 pid;  // in the watch's /proc, or 0 if it sees another. Then the next two identify it.
  u32 inner_pid;
  u64 pid_namespace;
  bool is_fork;
  struct {
    u64 anonymous, pool_rss, allocated, committed[BACKINGS];
  } inherited;

  std::atomic<bool> has_left, is_exiting;
  std::atomic<bool> attends;  // it has a thread, which drops its caches when the watch asks
  std::atomic<u32> dropped;   // the last such request that it has served
  Shared granted;             // all that its claims have ever got
  Shared cached, arrow;       // `arrow` is UNLIMITED without Arrow
  Shared counted_cache;       // its part of the table's `cached`. The survey writes this one.
  SharedText<128> name;
  SharedText<1024> obstacle;                       // why some of its memory is not counted
  SharedText<2048> closing;                        // what it has to say at the job's end
  SharedText<MOST_RANGES * sizeof(Range)> ranges;  // its pools' addresses, in order
};

struct JobTable {
  static constexpr u32 ROWS = 2048;
  static constexpr double PATIENCE = 2;  // seconds without a sign of life from the watch

  // These never change.
  u64 layout;  // a descendant may have another release of the library
  u64 area_size, proc_mount;
  u32 capacity;
  u32 founder;  // its pid
  u64 founder_started;
  bool is_supervised, is_named;  // the founder is `run`; the file is a memfd
  u64 ceilings[LEVELS];          // the operator's

  SharedText<1024> settings;  // for the Python side of each member
  std::atomic<u32> helper;    // a child of the founder's that is no part of the job
  Shared levels[LEVELS];      // the founder's
  std::atomic<bool> is_past_soft_limit;
  std::atomic<bool> overgrown;  // what cannot be refused has taken the job past its limit
  ChannelHub hub;
  SharedText<4 * KiB> spill_folder;  // for each process that joins. Empty: nothing spills.
  SpillCounts spill;

  // Between two looks `used` is taken to be `base + granted`, which no free lowers. It may be too
  // low by `doubt`.
  std::atomic<std::int64_t> base;
  Shared granted, granted_at_look, doubt, peak, cached;
  Shared shared_with_forks;  // the most of one process's pool, as of the last sample

  std::atomic<u32> asked, answered, wanted[DEPTHS];  // requests, by their numbers
  std::atomic<u32> drops;
  std::atomic<double> alive_at, looked_at;
  Shared joined;
  std::atomic<u32> rows_used;
  JobRow rows[ROWS];

  SharedText<4 * KiB> details;  // for a refusal
  SharedText<MiB> figures;      // as JSON, from the last sample that was asked for

  template <typename Visit>
  void for_each_row(Visit&& visit) {
    for (u32 i = 0; i < std::min<u32>(rows_used, ROWS); ++i)
      if (rows[i].state == RowState::Live) visit(i, rows[i]);
  }

  u64 level(Level which);
  u64 estimate() const { return std::max<std::int64_t>(base + granted, 0); }
  u64 claimed();
  bool is_watched() const { return seconds_now() < alive_at + PATIENCE; }
};

// Addresses that are unmapped with it.
class SharedMapping {
 public:
  SharedMapping() = default;
  explicit SharedMapping(Range range);
  SharedMapping(SharedMapping&& other) : range_(std::exchange(other.range_, {})) {}
  SharedMapping& operator=(SharedMapping&& other) {
    std::swap(range_, other.range_);
    return *this;
  }
  ~SharedMapping() { unmap(range_); }

  explicit operator bool() const { return range_.size(); }
  Range range() const { return range_; }

 private:
  Range range_;
};

struct Area : SharedMapping {
  static constexpr u64 HEAD = round_up(sizeof(MemberArea), 64 * KiB);

  using SharedMapping::SharedMapping;
  MemberArea* operator->() const { return static_cast<MemberArea*>(pointer(range().from)); }
  Channel& channel() const { return *static_cast<Channel*>(pointer(range().from + HEAD)); }
};

class JobFile {
 public:
  static constexpr const char* NAME = "device-memory-job";

  // Both give null on failure, with the cause in errno. `descriptor` becomes -1 where no file can
  // be had, and then only forks can join.
  static std::shared_ptr<JobFile> create(bool with_channels, int& descriptor);
  static std::shared_ptr<JobFile> open(int descriptor);

  explicit JobFile(Range range) : mapping_(range) {}
  JobTable& table() const { return *static_cast<JobTable*>(pointer(mapping_.range().from)); }

  // Empty on failure.
  Area map_area(u32 row, bool with_channel) const;

 private:
  SharedMapping mapping_;
};

}  // namespace dm
