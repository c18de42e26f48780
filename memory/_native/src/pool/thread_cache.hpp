// Small blocks that the hooks set aside unmerged, a few for each thread.
//
// Threads that churn tensors would otherwise pass the bins, the nodes and the memory itself from
// core to core at every call. The counters stay shared, and so exact.
#pragma once

#include <pthread.h>

#include "pool/cache.hpp"

namespace dm {

class alignas(128) ThreadCache {
 public:
  static constexpr u64 MOST_BYTES = 8 * MiB;  // over all threads

  Block* take(Lock& lock, u64 size) {
    for (unsigned age = 1; age <= SLOTS; ++age)
      if (unsigned slot = (next_ - age) % SLOTS; sizes_[slot] == size) return remove(lock, slot);
    return nullptr;
  }

  // For a block whose use has ended. It takes the place of the oldest.
  void put(Lock& lock, Block* b) {
    Ledger& ledger = *b->pool->ledger;
    // A size that is not coming back would only keep warm memory from the next request.
    if (std::exchange(freed_sizes_[hash_bits(b->size, 5)], b->size) != b->size) {
      return_to_cache(lock, b);
      return;
    }
    if (sizes_[(next_ - 1) % SLOTS] == 0) --next_;
    unsigned slot = next_++ % SLOTS;
    if (sizes_[slot]) return_to_cache(lock, remove(lock, slot));
    if (ledger.thread_cached + b->size > MOST_BYTES) {
      return_to_cache(lock, b);
      return;
    }
    set_state(lock, b, State::ThreadCached);
    if (b->pool->poisons) poison(b->range());
    ledger.thread_cached += sizes_[slot] = b->size;
    blocks_[slot] = b;
  }

  void flush(Lock& lock) {
    for (unsigned slot = 0; slot < SLOTS; ++slot)
      if (sizes_[slot]) return_to_cache(lock, remove(lock, slot));
  }

 private:
  static constexpr unsigned SLOTS = 8;

  Block* remove(Lock& lock, unsigned slot) {
    Block* b = blocks_[slot];
    before_change(lock, b);
    b->pool->ledger->thread_cached -= std::exchange(sizes_[slot], 0);
    return b;
  }

  u32 sizes_[SLOTS] = {};  // 0: the slot is empty
  unsigned next_ = 0;
  Block* blocks_[SLOTS] = {};
  u32 freed_sizes_[32] = {};  // by their hash
};

// By a hash, so that a thread's end needs no attention. Two threads may share a cache.
constexpr unsigned THREAD_CACHES = 32;

inline unsigned thread_cache_index() { return hash_bits(u64(pthread_self()), 5); }

}  // namespace dm
