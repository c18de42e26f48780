// Large hooked blocks that do not fit the job's limit, on files.
//
// A block is placed as it is made, since moving a live one is not always safe: see spill_evict.cpp.
// So blocks that last stop getting RAM well below the limit, and the rest is kept for temporaries.
// What has RAM keeps it if it can, and a cyclic pass reads only what is on files.
//
// A spilled block is a mapping of its own, whose head is RAM and whose rest is one unnamed file.
// The mapping alone keeps that file, so there is no descriptor to lose and nothing to clean up.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "hooks/lifetimes.hpp"
#include "pool/release.hpp"

namespace dm {

constexpr u64 LEAST_SPILLED = 256 * KiB;

// What stands for a source line in the figures.
constexpr const char *FORK_COPIES = "copies for forks", *EVICTED = "blocks moved out of RAM";

// How much a job may use, with a new block in RAM.
constexpr u64 ceiling_for(Outlook outlook, u64 limit) {
  // Small blocks cannot spill, and their pages come a granule at a time.
  u64 for_small = std::max(limit / 32, std::min(8 * GRANULE, limit / 10));
  if (outlook == Outlook::Brief) return limit - for_small;
  return limit - limit / (outlook == Outlook::Lasting ? 5 : 10);
}

// Calls `visit(part)` for the parts that are not all zeros, until it gives false.
template <typename Visit>
bool for_each_part_with_data(Range bytes, Visit&& visit) {
  for (u64 size; (size = std::min(bytes.size(), 256 * KiB)); bytes.from += size) {
    auto* data = static_cast<const u8*>(pointer(bytes.from));
    bool has_data = data[0] || std::memcmp(data, data + 1, size - 1);
    if (has_data && !visit(Range{bytes.from, bytes.from + size})) return false;
  }
  return true;
}

struct Placement {
  u64 in_ram = 0;  // of its bytes, from the first
  u64 site = 0;
  bool borrows = false;
};

class Spill {
 public:
  // With no folder, no more blocks spill. `own_code` is how the paths of our Python files begin.
  void set_folder(const std::string& folder, const std::string& own_code);
  std::string folder();

  static bool may_spill(u64 nbytes) {
    return nbytes >= LEAST_SPILLED && is_on_.load(std::memory_order_relaxed) && nbytes < TOO_LARGE;
  }
  static bool may_follow(const Block* b) {
    return has_begun_.load(std::memory_order_relaxed) && b->state != State::Slab &&
           b->use.charge.nbytes >= LEAST_SPILLED;
  }

  Placement place(u64 nbytes);

  // For a block that the pool has made.
  void follow(u64 address, u64 nbytes, const Placement& placement) noexcept;

  // Before the pool resizes it. False, and it is still followed, if any of it is on a file.
  bool forget(u64 address);

  // The address of a new block of zeros. Otherwise 0, and any cause but a limit is in `why`.
  u64 allocate(Pool& pool, u64 nbytes, const Placement& placement, std::string& why);

  // As a block ends. True if it has been dealt with, and the caller must not free it.
  bool release(Block* b);

  // Whether any of the block that begins at this address is on a file.
  bool is_spilled(u64 address);

  // Whether so many more bytes fit in RAM.
  bool has_room(u64 nbytes, Outlook outlook);

  // If they do not, it moves live blocks to files where that is safe. True if any has moved.
  bool make_room(u64 nbytes, Outlook outlook);

  // For what has gone on the place `disk`, since it did not fit.
  void note_on_disk(u64 nbytes);

  // See spill_fork.cpp for these.
  std::string why_no_fork();
  void before_fork();
  void after_fork(bool in_child);

 private:
  struct Large {
    Range pages, on_file;  // the second is the end of the first
    Ledger* ledger = nullptr;
    bool is_pooled = true;
    Lifetimes::Birth birth;
    u64 serial = 0, files = 0;
  };

  struct Copy {
    Large* of;
    u64 address;
  };

  static Gate::Room room(bool fresh);
  static u64 needed(const Gate::Room& job);
  static u64 map_file(const std::string& folder, u64 size, u64 at, bool with_contents);
  static std::string failure(const std::string& folder, u64 nbytes, int error);
  static void count(const Large& large, u64 sign);
  static bool move_mapping(Range from, u64 to);
  void set_on_file(Large& large, u64 from, u64 files);
  u64 evict(u64 wanted);
  std::string callers_line();
  std::vector<Large*> to_copy(u64 may_share);
  u64 bytes_forks_may_share();

  static constexpr u64 TOO_LARGE = u64{1} << 48;  // for any address space
  // Linux allows a process 65,530 mappings. A file may split another, and a fork takes one more.
  static constexpr u64 MOST_FILES = 20'000;
  static std::atomic<bool> is_on_, has_begun_;
  std::atomic<u64> mappings_{0};
  std::atomic<double> next_eviction_{0};

  std::mutex mutex_;  // guards all below
  std::string folder_, own_code_;
  std::map<u64, Large> blocks_;  // by address
  u64 serials_ = 0;
  Lifetimes lifetimes_;
  std::vector<Copy> copies_;  // during a fork
  std::string fork_failure_;
};

extern Spill& spill;

}  // namespace dm
