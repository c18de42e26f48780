#include "pool/release.hpp"

namespace dm {

void flush_side_caches(Pool& pool) {
  if (pool.guard) debugger.drain_quarantine(pool);
  HookCaches* caches = pool.hook_caches;
  if (!caches) return;
  for (ThreadCache& cache : caches->threads) {
    Lock lock(pool);
    cache.flush(lock);
  }
  caches->slabs.release_empty(pool);
}

u64 release_cached(Pool& pool, u64 want, bool safe_only, KeepAddresses keep) {
  if (!want) return 0;
  bool enough;
  {
    Lock lock(pool);
    enough = want <= pool.ledger->purgeable;
  }
  if (!enough) flush_side_caches(pool);
  u64 done = purge(pool, want, safe_only);
  release_address_space(pool, want == UNLIMITED && keep == KeepAddresses::No);
  if (!safe_only) {
    Lock lock(pool);
    pool.ledger->lower_recent_need();
  }
  return done;
}

}  // namespace dm
