// Giving cached memory back to its source.
//
// The lock is taken for one block at a time, and the source is called outside it.
#pragma once

#include "os/address_map.hpp"
#include "pool/cache.hpp"

namespace dm {

// The hooks' callers give back a bare pointer. No two hooked blocks begin in the same KiB.
extern AddressMap<Block*, 10, 27> hooked_blocks;

// Takes whole pages out of a cached block, and stops counting them.
Block* begin_purge(Lock& lock, Block* b, Range pages);

void decommit(Block* b);

// A segment that is in no bin starts on its way back. It counts as reserved until
// it is gone, since its stream may have work queued on it.
void begin_release(Lock& lock, Block* b);
void finish_release(Block* b);
void release_segment(Block* b);

inline bool is_safe_to_share(const Block* b) { return b->freed_at < b->pool->fences_passed; }

// Gives back about `want` bytes, the longest free first, and says how many. With `safe_only` it
// leaves what the pool's stream may still be using, as it always does for a fenced source.
u64 purge(Pool& pool, u64 want, bool safe_only = false);

// Gives back the address space of large purged ranges, which splits their segments. Unless `all`,
// only while the pool has more addresses without pages than with.
void release_address_space(Pool& pool, bool all);

// Under the lock: how much cache has to go before `incoming` more bytes are committed, if
// `reserved` is to stay within the limit, and within a slack of the recent need. The slack is
// `least`, and one part in `share` of the need, or more under churn.
u64 surplus(const Pool& pool, u64 incoming, u64 least, u64 share);

}  // namespace dm
