// The core's entry points for a block's life.
#pragma once

#include "pool/purger.hpp"
#include "pool/scrub.hpp"
#include "pool/take.hpp"

namespace dm {

// Null if a limit refuses, or there is no room within reach.
Block* allocate(Pool& pool, Request& r, Reach reach);
Block* allocate(Pool& pool, u64 nbytes, Reach reach);
Block* allocate_from_other_pool(Pool& pool, Pool& other, u64 nbytes);

// Counts memory that others manage, in a pool with no source. Null if a limit refuses.
Block* adopt(Pool& pool, u64 address, u64 size, u64 nbytes);

// Likewise, for whole pages that take `rounding` bytes beyond those in use.
Block* adopt_pages(Pool& pool, u64 address, u64 size, u64 nbytes, u64 rounding);

// Like `adopt`, whatever the limits say.
Block* adopt_unlimited(Pool& pool, u64 address, u64 nbytes);

// Whether the limits allow `nbytes`, in place of `old` if there is one.
bool is_admitted(Pool& pool, u64 nbytes, const Block* old);

// Whether an open tag's budget refuses `nbytes` in place of `old`; with no tag, the limit.
bool is_refused_by(Ledger& ledger, const Tag* tag, u64 nbytes, const Block* old);

// What a free has left to do once it has let go of the lock. It is made under the lock.
class AfterFree {
 public:
  AfterFree() = default;

  explicit AfterFree(Pool& pool) {
    const Ledger& ledger = *pool.ledger;
    // Two granules of grace, or a tight limit would cost a system call for every block.
    u64 grace = pool.closed ? 0 : 2 * GRANULE;
    if (ledger.purgeable <= grace) return;
    u64 over = std::min(minus(ledger.reserved.current, pool.cache_cap()), ledger.purgeable);
    if (over > grace && (pool.has_host_pages() || pool.closed))
      purge_ = pool.closed ? UNLIMITED : over;
    wake_ = ledger.purgeable >= WORTH_WATCHING && pool.wakes_purger.load(std::memory_order_relaxed);
  }

  void finish(Pool& pool) const {
    if (purge_) purge(pool, purge_);
    if (wake_) purger.wake_from_free(pool);
  }

 private:
  u64 purge_ = 0;
  bool wake_ = false;
};

void tidy_after_free(Pool& pool);

// Whether a fork may still have a block's pages. Writing to them again would then copy them, which
// takes new memory behind the job's back.
inline bool outlived_a_fork(const Block* b) {
  return b->born_at != process.forks && b->size >= 4 * SYSTEM_PAGE &&
         b->pool->source->pages_on_demand;
}

// For a block that is live or pending.
void free_block(Block* b);

// Stops counting a block as allocated, without making it available.
void make_pending(Block* b);

// Undoes that, whatever the limits now say.
void make_live_again(Block* b);

inline int heap_count(const Pool& pool) { return pool.page_size ? 3 : 2; }

Pool* open_pool(Ledger& ledger, PageSource* source, bool caches, u64 label, u64 alignment,
                bool debug);

// Gives its cache back, and keeps none from now on. Its blocks stay valid.
void close_pool(Pool& pool);

// For a pool that can never be destroyed: gives back the pages of its bins, which are all zeros
// once it is closed and empty. False if it is not. The one system call is under the lock, since a
// thread that came too late for the pool may still put a block in it.
bool discard_bins(Pool& pool);

// False if it still has memory, and so must be leaked along with its ledger and its source.
bool destroy_pool(Pool* pool);

}  // namespace dm
