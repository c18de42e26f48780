// Counting the tensors of torch's own device allocators, which report to us as they work.
//
// They call under their own lock, from any thread, and cannot be refused.
#pragma once

#include <unordered_set>

#include "hooks/hooks.hpp"

namespace dm {

// Between these two calls a thread takes memory from torch that is counted as a block or a segment
// of ours. They nest, and are made under the interpreter lock.
extern __thread int own_depth;
extern AtomicCount own_total;  // of all threads, which spares most calls the thread-local

void begin_own_allocation();
void end_own_allocation();

DM_SLOW_PATH inline bool is_in_own_allocation() { return own_depth; }

// The tracked tensors of one place. It is never destroyed, since a call may be on its way in.
class Tracker {
 public:
  explicit Tracker(Ledger& ledger) : ledger(ledger) {}

  Ledger& ledger;

  // Until `finish_seeding`, what torch reports overrules what `seed` is told, which may be stale.
  void start();
  void seed(u64 address, u64 nbytes, u64 stream);
  void finish_seeding();
  void stop();
  void note_allocation(u64 address, u64 nbytes, u64 stream);
  void note_free(u64 address);
  Pool& pool_of(u64 stream);

 private:
  Pool& find_pool(u64 stream);

  static constexpr unsigned BUCKET_BITS = 16;
  static constexpr u64 BUCKETS = u64{1} << BUCKET_BITS;

  struct StreamPool {
    Pool pool;
    StreamPool* next;
  };

  // A tracked block has no page source, so its `owner` is free to chain a bucket.
  static Block*& next_of(Block* b) { return reinterpret_cast<Block*&>(b->owner); }
  Block*& bucket_of(u64 address) { return buckets_[hash_bits(address, BUCKET_BITS)]; }

  // It is a segment to itself, like any block that is adopted.
  void add(Pool& pool, u64 address, const Charge& charge);
  void remove(Lock& lock, Block** link);
  void note_reported(u64 address);

  bool on_ = false;
  u64 count_ = 0;
  MappedArray<Block*> buckets_{BUCKETS};
  std::atomic<StreamPool*> pools_{nullptr}, recent_{nullptr};

  std::atomic<bool> seeding_{false};
  std::mutex seeding_mutex_;  // guards `reported_`, and is taken before the pool's lock
  std::unordered_set<u64> reported_;
};

// By device index, for the one kind of accelerator that a torch build has. Null while it is off.
extern std::atomic<Tracker*> trackers[256];

// Has torch hand a thread's tags on to the threads that run its backward passes.
extern std::atomic<void (*)(const void*)> hand_on_tags;
extern __thread bool has_own_tags;  // now, or once
extern __thread const TagSet* handed_on;

// When a scope opens or closes, and at an allocation, since a thread's tasks take turns unseen.
void share_tags(const TagSet* tags);

// Autograd's threads do not open the tags of the thread that called backward, and are lent them.
class LentTags {
 public:
  explicit LentTags(const void* (*find)());
  ~LentTags();

 private:
  const TagSet* lent_ = nullptr;
};

extern const dm_tracker_api tracker_api;

}  // namespace dm
