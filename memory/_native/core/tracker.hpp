// Counting the tensors of torch's own device allocators, which report to us as they work.
//
// They call under their own lock, from any thread, and cannot be refused. Each function takes the
// pool's lock itself.
#pragma once

#include <unordered_set>

#include "hooks.hpp"

namespace dm {

// Between these two calls a thread takes memory from torch that is counted as a block or a segment
// of ours. They nest, and are made under the interpreter lock.
inline thread_local int own_depth = 0;
inline AtomicCount own_total;  // of all threads, which spares most calls the thread-local

inline void begin_own_allocation() { ++own_depth, own_total = own_total + 1; }
inline void end_own_allocation() { --own_depth, own_total = own_total - 1; }
DM_SLOW_PATH bool is_in_own_allocation() { return own_depth; }

// The tracked tensors of one place. It is never destroyed, since a call may be on its way in.
class Tracker {
 public:
  explicit Tracker(Ledger& ledger) : ledger(ledger) {}

  Ledger& ledger;

  // Until `finish_seeding`, what torch reports overrules what `seed` is told, which may be stale.
  void start() {
    seeding_ = true;
    if (journal_epoch) journal.introduce(ledger, {});
    Lock lock;
    on_ = true;
  }

  void seed(u64 address, u64 nbytes, u64 stream) {
    std::lock_guard<std::mutex> held(seeding_mutex_);
    if (!reported_.count(address)) add(pool_of(stream), address, {nbytes, nullptr, nullptr});
  }

  void finish_seeding() {
    std::lock_guard<std::mutex> held(seeding_mutex_);
    seeding_ = false;
    reported_ = {};
  }

  void stop() {
    Lock lock;
    on_ = false;
    for (u64 bucket = 0, work = 1; bucket < BUCKETS && count_; ++work) {
      buckets_[bucket] ? remove(&buckets_[bucket]) : void(++bucket);
      if (work % 256 == 0) lock.let_others_in();
    }
  }

  DM_FAST_PATH void note_allocation(u64 address, u64 nbytes, u64 stream) {
    if (seeding_) note_reported(address);
    if (own_total && is_in_own_allocation()) return;
    Pool& pool = pool_of(stream);
    Request r(pool, nbytes);
    add(pool, address, r.charge);
  }

  DM_FAST_PATH void note_free(u64 address) {
    if (seeding_) note_reported(address);
    Lock lock;
    Block** link = &bucket_of(address);
    while (*link && (*link)->address != address) link = &next_of(*link);
    if (*link) remove(link);
  }

  Pool& pool_of(u64 stream) {
    StreamPool* found = recent_.load(std::memory_order_acquire);
    return found && found->pool.label == stream ? found->pool : find_pool(stream);
  }

 private:
  DM_SLOW_PATH Pool& find_pool(u64 stream) {
    StreamPool* found;
    for (found = pools_; found && found->pool.label != stream;) found = found->next;
    if (!found) {
      found = new StreamPool;
      found->pool.ledger = &ledger, found->pool.label = stream, found->pool.only_tracks = true;
      found->next = pools_;
      while (!pools_.compare_exchange_weak(found->next, found)) continue;
    }
    recent_.store(found, std::memory_order_release);
    return found->pool;
  }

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
  void add(Pool& pool, u64 address, const Charge& charge) {
    LockWithNodes lock;
    if (!lock || !on_) return;
    Block*& first = bucket_of(address);
    Block* b = add_segment(pool, {address, charge.nbytes, first}, LARGE);
    first = b;
    count_pages(b, true);
    make_live(b, charge);
    ledger.tracked = ledger.tracked + 1;
    ++count_;
  }

  void remove(Block** link) {
    Block* b = std::exchange(*link, next_of(*link));
    end_use(b);
    count_pages(b, false);
    remove_segment(b);
    --count_;
  }

  DM_SLOW_PATH void note_reported(u64 address) {
    std::lock_guard<std::mutex> held(seeding_mutex_);
    if (seeding_) reported_.insert(address);
  }

  bool on_ = false;
  u64 count_ = 0;
  MappedArray<Block*> buckets_{BUCKETS};
  std::atomic<StreamPool*> pools_{nullptr}, recent_{nullptr};

  std::atomic<bool> seeding_{false};
  std::mutex seeding_mutex_;  // guards `reported_`, and is taken before the pool's lock
  std::unordered_set<u64> reported_;
};

// By device index, for the one kind of accelerator that a torch build has. Null while it is off.
inline std::atomic<Tracker*> trackers[256];

// Has torch hand a thread's tags on to the threads that run its backward passes.
inline std::atomic<void (*)(const void*)> hand_on_tags{nullptr};
inline thread_local bool has_own_tags = false;  // now, or once
inline thread_local const TagSet* handed_on = nullptr;

// When a scope opens or closes, and at an allocation, since a thread's tasks take turns unseen.
inline void share_tags(const TagSet* tags) {
  has_own_tags |= tags != nullptr;
  auto hand_on = hand_on_tags.load();
  if (!hand_on || tags == handed_on) return;
  if (tags) ++tags->references;
  hand_on(handed_on = tags);
}

// Autograd's threads do not open the tags of the thread that called backward, and are lent them.
class LentTags {
 public:
  explicit LentTags(const void* (*find)()) {
    if (!DM_OBSERVED(tags_in_use.load(std::memory_order_relaxed)) || thread_tags) return;
    share_tags(interpreter.open_tags());
    if (!has_own_tags) lent_ = thread_tags = static_cast<const TagSet*>(find());
  }
  ~LentTags() {
    if (lent_) thread_tags = nullptr;
  }

 private:
  const TagSet* lent_ = nullptr;
};

// Our part of torch's error, or null if we know no more than torch does.
inline const char* explain_tracked_refusal(int device, u64 nbytes, u64 device_free, u64 stream) {
  Tracker* tracker = trackers[device];
  if (!tracker || is_in_own_allocation()) return nullptr;
  const Refusal& refusal = refuse(tracker->pool_of(stream), nbytes, device_free);
  if (refusal.cause != "limit" && largest_tags(tracker->ledger).empty()) return nullptr;
  std::snprintf(hook_failure, sizeof hook_failure, "%s", refusal.message.c_str());
  return hook_failure;
}

inline const dm_tracker_api tracker_api = {
    [](int device, uint64_t address, uint64_t nbytes, uint64_t stream, const void* (*tags)()) {
      if (Tracker* tracker = trackers[device]) {
        LentTags lent(tags);
        tracker->note_allocation(address, nbytes, stream);
      }
    },
    [](int device, uint64_t address) {
      if (Tracker* tracker = trackers[device]) tracker->note_free(address);
    },
    explain_tracked_refusal,
    [](void* tags) {
      if (tags) --static_cast<TagSet*>(tags)->references;
    },
};

}  // namespace dm
