// What a block is charged as: its size, its tags and the stack that asked for it.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "os/checks.hpp"

// Tags, recording and debugging hide behind this. bench/ builds a copy of the pool without
// them, to measure what they cost while switched off.
#ifdef DM_UNOBSERVED
#define DM_OBSERVED(condition) (false && (condition))
#else
#define DM_OBSERVED(condition) __builtin_expect(bool(condition), 0)
#endif

namespace dm {

// Something that became useless under the lock, and whose destruction has to wait for its end.
struct Garbage {
  virtual void destroy() = 0;
  Garbage* next_garbage = nullptr;
};

// Something that a journal has to describe before an event may refer to it.
struct Noted {
  u32 id = 0;
  mutable std::atomic<u32> noted_in{0};  // the epoch of the channels that have it
};

// It lives for as long as a block, an event or the recorder's cache refers to it.
struct Stack : Garbage, Noted {
  // A module's path, a role, and then the frames as `write_frames` gives them. Each field is ended
  // by NUL.
  std::string text;
  std::atomic<u64> references{1};
  mutable u32 site = 0;  // in the heap's table, once it has been noted

  const char* module() const { return text.c_str(); }
  const char* role() const { return std::strchr(module(), 0) + 1; }
  std::string_view frames() const {
    return std::string_view(text).substr(std::strchr(role(), 0) + 1 - module());
  }

  bool drop_unless_last() {
    for (u64 count = references.load(std::memory_order_relaxed); count > 1;)
      if (references.compare_exchange_weak(count, count - 1)) return true;
    return false;
  }
};

// Tags and their sets are interned. tags.pyx frees those that have long been idle.
struct Tag {
  std::string name;
  std::size_t id = 0;
  std::atomic<u64> limit{UNLIMITED};
};

// The distinct tags of some nested `with` blocks, outermost first.
struct TagSet : Noted {
  std::vector<Tag*> tags;
  bool is_parked = false;                  // its blocks hold the contents of sleeping Buffers
  mutable std::atomic<u64> references{0};  // of blocks, events and copies of those
};

// No constructor, since blocks keep it in a union.
struct Charge {
  u64 nbytes;  // as asked for
  const TagSet* tags;
  Stack* stack;
};

inline Stack* add_reference(Stack* stack) {
  if (DM_OBSERVED(stack)) stack->references.fetch_add(1, std::memory_order_relaxed);
  return stack;
}

// For whatever keeps a copy of a charge.
inline void add_references(const Charge& charge) {
  add_reference(charge.stack);
  if (DM_OBSERVED(charge.tags)) ++charge.tags->references;
}

// Outside any lock. A stack's `destroy` drops one reference.
inline void destroy_references(const Charge& charge) {
  if (charge.stack) charge.stack->destroy();
  if (charge.tags) --charge.tags->references;
}

}  // namespace dm
