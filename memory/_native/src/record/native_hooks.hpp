// Shows the heap's sampler what native libraries allocate, and notes the children that are killed.
#pragma once

#include "os/numbers.hpp"

namespace dm {

// For memory that native code has just got, on any thread. Gives `data`.
void* seen_native(void* data, u64 nbytes);

// For those loaded since the last call. `interpreter` is an address inside Python itself, whose
// allocations are seen at a higher level, and whose waits are followed.
void hook_new_libraries(const void* interpreter);

// Arrow has an allocator of its own. These are the slots of its pool's methods Allocate, Reallocate
// and Free.
void hook_arrow(void** allocate, void** reallocate, void** free);

}  // namespace dm
