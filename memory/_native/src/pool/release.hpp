// Giving a pool's cache back on request, with what the hooks and the debug option have set aside.
#pragma once

#include "pool/debug.hpp"
#include "pool/slabs.hpp"
#include "pool/thread_cache.hpp"

namespace dm {

struct HookCaches {
  ThreadCache threads[THREAD_CACHES];
  Slabs slabs;
  Pool* spilled = nullptr;  // counts the blocks that are on files, in the same ledger
};

void flush_side_caches(Pool& pool);

enum class KeepAddresses : bool { No, Yes };

// Gives back about `want` bytes, and says how many. UNLIMITED gives back all spare addresses too,
// unless they are to be kept.
u64 release_cached(Pool& pool, u64 want, bool safe_only = false,
                   KeepAddresses keep = KeepAddresses::No);

}  // namespace dm
