// Giving a pool's cache back on request, with what the hooks and the debug option have set aside.
#pragma once

#include "debug.hpp"
#include "slabs.hpp"
#include "thread_cache.hpp"

namespace dm {

struct HookCaches {
  ThreadCache threads[THREAD_CACHES];
  Slabs slabs;
};

inline void flush_side_caches(Pool& pool) {
  if (pool.guard) debugger.drain_quarantine(pool);
  HookCaches* caches = pool.hook_caches;
  if (!caches) return;
  for (ThreadCache& cache : caches->threads) {
    Lock lock;
    cache.flush();
  }
  caches->slabs.release_empty();
}

// Gives back about `want` bytes, and says how many. UNLIMITED gives back all spare addresses too.
inline u64 release_cached(Pool& pool, u64 want, bool safe_only = false) {
  if (!want) return 0;
  bool enough;
  {
    Lock lock;
    enough = want <= pool.ledger->purgeable;
  }
  if (!enough) flush_side_caches(pool);
  u64 done = purge(pool, want, safe_only);
  release_address_space(pool, want == UNLIMITED);
  if (!safe_only) {
    Lock lock;
    pool.ledger->lower_recent_need();
  }
  return done;
}

}  // namespace dm
