// The pool's record, and a request to it.
#pragma once

#include <memory>

#include "pool/bins.hpp"
#include "pool/lock.hpp"
#include "pool/page_source.hpp"

namespace dm {

struct HookCaches;

// The free blocks of one size class.
struct Heap {
  Bins cached;
  // With a paged source, the purged ranges. Otherwise the wholly free segments, which other streams
  // can take, and which are not among `cached`.
  Bins unused;
  Block* top = nullptr;  // the highest block of the segment that is extended when it has no room
};

// The very large sizes that lie within about a factor of two of a block that has been freed. Any
// narrower, and temporaries whose sizes vary would keep paying for fresh pages.
class FreedSizes {
 public:
  static constexpr u64 LEAST = 32 * MiB;  // from here glibc always gives fresh pages

  void add(u64 size) {
    if (size >= LEAST) bits_ |= u64{0x1ff} << (step(size) - 4);
  }
  bool is_new(u64 size) const { return size >= LEAST && !(bits_ >> step(size) & 1); }

 private:
  // Four to a doubling, with four to spare at either end.
  static int step(u64 size) {
    int top = 63 - __builtin_clzll(size);
    return std::min(4 * (top - __builtin_ctzll(LEAST) + 1) + int(size >> (top - 2) & 3), 59);
  }

  std::atomic<u64> bits_{0};
};

// The blocks of one place that belong to one stream.
struct Pool {
  // These never change, and need no lock.
  Ledger* ledger = nullptr;
  PageSource* source = nullptr;   // none: it only counts memory that others manage
  u64 page_size = 0;              // the source's
  std::unique_ptr<Heap[]> heaps;  // by size class. None: it caches nothing
  u64 label = 0;                  // the stream's, for traces
  u64 alignment = 64;
  u64 guard = 0;             // debug bytes on each side of a block
  bool poisons = false;      // AddressSanitizer is told which of its bytes are in use
  bool staggers = false;     // see `lead_before`
  bool only_tracks = false;  // it counts torch's tensors, which no tag's budget can refuse
  bool borrows = false;      // the pages of its blocks count in the job elsewhere, or not at all

  std::atomic<HookCaches*> hook_caches{nullptr};  // made when it is first hooked
  std::atomic<bool> wakes_purger{false};          // it has a purger, whose thread is not running
  FreedSizes freed_sizes;
  bool closed = false;     // it keeps no cache from now on
  bool abandoned = false;  // in a forked child: its pages are the parent's, and are never touched

  alignas(64) List<Block, age_links> by_age;  // its purgeable blocks, the longest free first
  u64 mapped = 0;                             // the address space that it holds
  // How many fences have been put on its stream, and how many of them the stream has passed. What
  // was free before a passed fence may go to other streams, or lose its pages.
  u32 fences = 0, fences_passed = 0;
  u64 grown_for[8] = {}, growths = 0;  // the sizes of the last requests that took a new segment

  bool has_grown_for(u64 size) const { return std::count(grown_for, grown_for + 8, size); }
  bool counts_in_job() const { return ledger->is_ram() && !borrows; }
  // Whether the CPU may write its blocks, and purge them at any time.
  bool has_host_pages() const { return page_size && source->cpu_cached; }
  u64 cache_cap() const { return closed ? 0 : ledger->limit; }

  // Where whole segments are cached, small blocks round as in torch's CUDA allocator. They have
  // its segments too, and so pack as its do, and not by luck a segment better or worse.
  u64 padded(u64 nbytes) const {
    bool as_torch = !page_size && heaps && nbytes > 256 && nbytes <= LARGEST_SMALL;
    return round_up(nbytes, as_torch ? std::max<u64>(alignment, 512) : alignment) + 2 * guard;
  }
};

Lock::Lock(const Pool& pool) : Lock(*pool.ledger) {}
Lock::Lock(const Block* b) : Lock(*b->pool->ledger) {}

// Before any change to a block: see Nodes::start_reading.
inline void before_change(Lock& lock, Block* b) {
  DM_ASSERT(&lock.ledger == b->pool->ledger && b->state != State::Spare);
  lock.ledger.nodes.before_change(b);
}

inline void set_state(Lock& lock, Block* b, State state) {
  DM_ASSERT(&lock.ledger == b->pool->ledger && may_become(b->state, state));
  b->state = state;
}

inline u64 user_address(const Block* b) { return b->address + b->pool->guard; }

// Made and destroyed without the lock.
struct Request {
  Request(Pool& pool, u64 nbytes)
      : charge{nbytes, nullptr, nullptr},
        size(pool.padded(nbytes)),
        size_class(nbytes <= LARGEST_SMALL ? SMALL : LARGE),
        possible(nbytes < u64{1} << 63) {
    constexpr auto relaxed = std::memory_order_relaxed;
    if (DM_OBSERVED(process.tags_in_use.load(relaxed) | process.stack_users.load(relaxed)))
      observe(*pool.ledger);
  }

  ~Request() {
    if (DM_OBSERVED(charge.stack)) charge.stack->destroy();
  }

  Request(const Request&) = delete;

  Charge charge;
  u64 size;  // of the block
  SizeClass size_class;
  bool possible;
  bool unlimited = false;    // the memory exists already, and is only being counted
  bool huge_pages = false;   // the caller would have asked the system for them
  bool wants_fresh = false;  // the caller will clear or discard the block, but for `fresh`
  bool is_tight = false;     // no pages are committed ahead of it
  Range fresh;               // a result, if `wants_fresh`: pages that were committed for it

 private:
  void observe(Ledger& ledger) {
    const TagSet* tags = process.tags_in_use ? current_tags() : nullptr;
    if (tags && !ledger.accounts.open(*tags)) possible = false;
    if (possible) charge.tags = tags;
    if (!process.stack_users || !process.sink) return;
    charge.stack = process.sink->current_stack();
    process.sink->introduce(ledger, charge);
  }
};

// Room at the gate, for pages that a pool is about to commit and count. Made without the lock.
class Admission {
 public:
  Admission(Pool& pool, u64 nbytes) : claim_{nbytes} {
    if (nbytes && pool.counts_in_job()) gate_ = process.gate;
    granted_ = !gate_ || gate_->claim(pool, claim_);
  }
  ~Admission() {
    if (gate_ && granted_) gate_->end_claim(claim_);
  }
  Admission(const Admission&) = delete;

  explicit operator bool() const { return granted_; }

 private:
  Gate::Claim claim_;
  Gate* gate_ = nullptr;
  bool granted_;
};

// What limits and budgets count for a block, which may be null.
inline Charge counted_charge(const Block* b) {
  if (!is(b, State::Live)) return {};
  Charge charge = b->use.charge;
  if (!b->pool->heaps) charge.nbytes += b->use.rounding;
  return charge;
}

inline void set_rounding(Lock& lock, Block* b, u64 nbytes) {
  if (!b->pool->heaps)
    lock.ledger.add_rounding(b->use.charge, nbytes - std::exchange(b->use.rounding, nbytes));
}

inline bool admits(const Pool& pool, const Request& r, const Charge& old = {}) {
  return r.possible && (pool.ledger->admits(r.charge, old) || r.unlimited);
}

}  // namespace dm
