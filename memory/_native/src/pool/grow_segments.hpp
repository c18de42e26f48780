// How a pool of whole segments grows, and how the pools of a place's streams share them.
#pragma once

#include "pool/purge.hpp"

namespace dm {

// Counts a segment, and serves the request from it. Null if a limit refuses.
Block* take_from_segment(Pool& pool, const Request& r, const Segment& segment);

// Null if a limit or the source refuses.
Block* grow_by_segment(Pool& pool, const Request& r);

// Serves a request from a free segment of another stream's pool, if that stream is past it.
Block* take_from_other_pool(Pool& pool, Pool& other, const Request& r);

// Gives the number of a new fence, or 0 if the pool has no segment that waits for one. The caller
// then records an event on its stream, and calls `pass_fence` once that has completed.
u32 begin_fence(Pool& pool);
void pass_fence(Pool& pool, u32 fence);
u64 surplus_before_growth(Pool& pool, u64 nbytes);

}  // namespace dm
