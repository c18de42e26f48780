// Changing a live block's size without copying all of it: where it lies, or by moving its pages.
//
// To the counters and to a trace that is a free and an allocation, at one instant.
#pragma once

#include <optional>

#include "pool/allocate.hpp"
#include "pool/zeros.hpp"

namespace dm {

// Gives the block, which may have moved with its contents. Null leaves it as it was: the caller
// may then allocate and copy.
Block* resize(Block* b, Request& r);
Block* resize(Block* b, u64 nbytes);

// For a block of `adopt_pages` whose manager now holds `size` bytes, of which `nbytes` are in use.
// With none in use it is pending. False if a limit refuses.
bool resize_adopted(Block* b, u64 size, u64 nbytes, u64 rounding);

}  // namespace dm
