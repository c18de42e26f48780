// How a pool with a paged source grows: it commits pages in a purged range, beside cached bytes
// where it can, and pays for them with pages that lie idle elsewhere.
#pragma once

#include "pool/purge.hpp"

namespace dm {

// Commits a range that no other thread can reach, after making room for it. Pages that cannot be
// moved have to be faulted in again once they are purged, so those get more slack.
bool commit_pages(Pool& pool, Range range, bool keep_zero);

// A range that is being committed, and the cached blocks on either side that count on it.
struct Claim {
  Block *below = nullptr, *gap = nullptr, *above = nullptr;
};

inline u64 cached_size(const Block* b) { return is(b, State::Cached) ? b->size : 0; }

// Claims what it takes to reach `end` from a purged block, which with its cached
// neighbours is long enough. With `ahead` it goes on to the end of a commit step, so that the next
// requests find pages, and whole granules can be moved in.
Claim claim_up_to(Lock& lock, Block* purged, u64 end, bool ahead);

// The claim's pages start to count. Gives it as one block, which is in no bin.
Block* join_claim(Lock& lock, const Claim& claim);

// Commits the claim's gap if the job has room for it, and otherwise undoes the claim.
bool commit_claim(const Claim& claim, const Admission& room, bool keep_zero);

Segment reserve_granules(Pool& pool, u64 size, u64 wanted);

// Null if a limit or the source refuses.
Block* grow_by_pages(Pool& pool, Request& r);

}  // namespace dm
