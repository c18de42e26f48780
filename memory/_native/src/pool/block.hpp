// A block of address space.
#pragma once

#include "pool/charge.hpp"
#include "os/list.hpp"

namespace dm {

struct Block;
struct Pool;

enum class State : u8 {
  Spare,  // a node that describes nothing
  // With no pages behind it:
  Purged,      // free, and in its heap's bins
  GrowthRoom,  // kept for the block below it to grow into
  InTransit,   // a thread is committing or decommitting it, outside the lock
  // Committed, and so counted as reserved:
  Cached,        // free, and in its heap's bins
  Claimed,       // free, but set aside by a thread that is at work outside the lock
  ThreadCached,  // free, and unmerged in a thread cache
  Quarantined,   // dropped, and watched by the debug option
  Releasing,     // a whole segment on its way back to the page source
  Slab,          // divided into slots for tiny blocks
  Pending,       // dropped, but a stream may still touch it
  Live,          // held by a user, and counted as allocated
};

// Each has segments to itself, so that a small block which lives long cannot keep large ones from
// merging. Slabs are apart because they are whole pages.
enum SizeClass : u8 { LARGE, SMALL, SLABS };
constexpr u64 LARGEST_SMALL = 1 * MiB;

// How a block that was asked for as zeros got them: see zeros.hpp.
enum class Zeroed : u64 { No, ByWriting, ByFreshPages };

// A segment is a chain of adjacent blocks.
struct Block {
  u64 address;
  u64 size;  // padding included
  Block *below, *above;
  Pool* pool;
  void* owner;  // the page source's own record of the segment, if it keeps one
  union {
    struct {
      Links<Block> bin;  // or the list that holds a slab or a spare node
      Links<Block> age;  // if it is purgeable
    } links;
    struct {
      Charge charge;
      union {
        Zeroed zeroed;  // in a pool with a cache
        u64 rounding;   // in any other: see Ledger
      };
    } use;
  };
  union {
    u32 freed_at;  // a purgeable block: its pool's `fences` when it became so
    u32 born_at;   // a block in use: the process's `forks` when it became so
  };
  u16 position;  // in its chunk of nodes
  State state;
  SizeClass size_class : 2;
  bool mark : 1;  // see nodes.hpp

  u64 end() const { return address + size; }
  Range range() const { return {address, end()}; }
  bool is_whole_segment() const { return !below && !above; }
};

// Whether a block may go from one state to the other.
constexpr bool may_become(State from, State to) {
  bool in_use = from == State::Live || from == State::Pending;
  switch (to) {
    case State::Spare:
      return true;
    case State::Purged:
      return from >= State::Purged && from <= State::InTransit;
    case State::GrowthRoom:
      return from == State::InTransit;
    case State::InTransit:
      return from >= State::Purged && from <= State::Claimed;
    case State::Cached:
      return from >= State::InTransit && from != State::Releasing;
    case State::Claimed:
      return in_use || from == State::InTransit || from == State::Cached;
    case State::ThreadCached:
    case State::Quarantined:
      return in_use;
    case State::Releasing:
      return in_use || from == State::Cached;
    case State::Slab:
      return from == State::Claimed;
    case State::Pending:
      return from == State::Live;
    case State::Live:
      return in_use || from == State::InTransit || from == State::Cached ||
             from == State::ThreadCached;
  }
  return false;
}

inline bool is(const Block* b, State state) { return b && b->state == state; }
inline bool is_committed(const Block* b) { return b && b->state >= State::Cached; }

inline Links<Block>& bin_links(Block* b) { return b->links.bin; }
inline Links<Block>& age_links(Block* b) { return b->links.age; }

using Blocks = List<Block, bin_links>;

}  // namespace dm
