// Call stacks, each kept once and for as long as a block, an event or the cache refers to it.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "record/caller.hpp"
#include "pool/lock.hpp"

namespace dm {

struct StackTable {
  std::mutex mutex;  // guards the fields below, and a stack's way to and from no references
  std::unordered_map<std::string_view, Stack*> by_text;
  u64 bytes = 0, most_bytes = 0;
  u32 made = 0, forgotten = 0;  // ids: the last, and the last that is in no table
  // Putting frames into words takes microseconds, so recent callers are remembered by their hash.
  std::unordered_map<u64, Stack*> by_caller;
  std::deque<u64> cached_keys;  // the oldest first
  u64 cached_bytes = 0;
};

extern StackTable& stacks;

// The stack with this text, and a reference for the caller.
Stack* intern_stack(const std::string& text);

// With a reference for the caller, or null.
Stack* find_cached_stack(u64 key);

void cache_stack(u64 key, Stack* stack);
void end_stack_use();

// From now on a caller gets a new stack, so a block's stack tells whether it is from before. Gives
// the last of the old ids.
u32 forget_stacks();

}  // namespace dm
